"""What a rank does for a job: NeMo's trainer, the loop around each step, and the passes without gradients."""

from nemo_kd.portable.importing import import_megatron

import_megatron()
