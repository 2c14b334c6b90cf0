"""A student and a teacher together: the LightningModule, its step, and what passes between stages."""

from nemo_kd.portable.startup import import_megatron

import_megatron()
