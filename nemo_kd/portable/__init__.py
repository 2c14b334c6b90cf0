"""What lets Megatron-Core run without CUDA or Transformer Engine.

Every patch to another package lives here. Importing this package changes nothing; `install` does.
"""

import functools


@functools.cache
def install() -> None:
    """Fill in what this machine lacks. With a GPU, Transformer Engine and `mamba_ssm`, that is nothing."""
    import torch
    from megatron.core.transformer.moe import moe_utils

    from nemo_kd.portable import adam, cpu, mamba

    adam.install()
    mamba.install()
    vars(moe_utils).setdefault("te_general_gemm", None)  # the router reads this name, which only the engine binds
    if not torch.cuda.is_available():
        cpu.install()
