from nemo_kd.portable.importing import import_megatron

import_megatron()
