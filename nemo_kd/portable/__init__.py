"""What lets the same code run on a CPU and on a GPU, with Transformer Engine or without.

Every patch to another package lives here. Importing this package changes nothing; `install` does. The patches replace
private names, and names as upstream modules have imported them, so check each when a bound in `versions.py` moves.
"""

import functools


@functools.cache
def install() -> None:
    """Fill in what this machine lacks, and mend how checkpoints load."""
    import torch

    from nemo_kd.portable import adam, any_device, cpu, layers

    adam.install()
    layers.install()
    any_device.install()
    if not torch.cuda.is_available():
        cpu.install()
