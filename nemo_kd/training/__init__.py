"""What the ranks of all jobs share: NeMo's trainer, the data module, and rollouts."""

from nemo_kd.portable.startup import import_megatron

import_megatron()
