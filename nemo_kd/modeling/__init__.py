"""Building one rank's share of a model, in Megatron-Core's layers."""

from nemo_kd.portable.importing import import_megatron

import_megatron()
