"""Building one rank's share of a model, in Megatron-Core's layers."""

from nemo_kd.portable.startup import import_megatron

import_megatron()
