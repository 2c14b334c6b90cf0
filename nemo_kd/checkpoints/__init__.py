"""One reader and one writer for each checkpoint format."""

from nemo_kd.architecture.families import has_hf_class
from nemo_kd.checkpoints.formats.hf import NotNativeError, write_hf
from nemo_kd.checkpoints.formats.megatron import write_megatron
from nemo_kd.checkpoints.formats.nemo2 import is_quantized, sharded_weights, write_nemo, write_nemo_context
from nemo_kd.checkpoints.migrate import is_same_model
from nemo_kd.checkpoints.model import Layout, Model
from nemo_kd.checkpoints.opening import open_model, write_model
from nemo_kd.checkpoints.storage.chunked import check_pickles, check_tensors
from nemo_kd.checkpoints.storage.stored import DamagedError
