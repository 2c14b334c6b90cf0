"""Names that upstream code reads though nothing has bound them, mostly as an optional package is absent."""

import warnings
from types import SimpleNamespace

from megatron.core import model_parallel_config
from megatron.core.transformer.moe import moe_utils
from nemo.lightning import nemo_logger


def install() -> None:
    vars(moe_utils).setdefault("te_general_gemm", None)  # Transformer Engine's, in the router
    vars(model_parallel_config).setdefault("warnings", warnings)  # never imported, and used with experts and TP
    if not nemo_logger.HAVE_RES:  # nvidia-resiliency-ext's, in an `isinstance` that sets up checkpoints
        nemo_logger.lcp = SimpleNamespace(LocalCheckpointCallback=())
