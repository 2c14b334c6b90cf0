"""What lets Megatron-Core run without CUDA or Transformer Engine.

Every patch to another package lives here. Importing this package changes nothing; `install` does.
"""

import functools


@functools.cache
def install() -> None:
    """Fill in what this machine lacks. With a GPU and Transformer Engine, that is nothing."""
    import torch

    from nemo_kd.portable import adam, cpu

    adam.install()
    if not torch.cuda.is_available():
        cpu.install()
