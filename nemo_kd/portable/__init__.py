"""What lets Megatron-Core run without CUDA or Transformer Engine.

Every patch to another package lives here. Importing this package changes nothing; `install` does.
"""

import functools


@functools.cache
def install() -> None:
    """Fill in what this machine lacks, and mend how checkpoints load."""
    import torch

    from nemo_kd.portable import absent, accumulation, adam, cpu, mamba, restoring

    adam.install()
    accumulation.install()
    mamba.install()
    absent.install()
    restoring.install()
    if not torch.cuda.is_available():
        cpu.install()
