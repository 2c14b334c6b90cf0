"""An adapter's starting weights, on torch alone, so that the float64 reference can start from them too."""

import torch

from nemo_kd.files.hashing import digest


def first_matrix(rank: int, inputs: int, seed: int, layer: int, target: str) -> torch.Tensor:
    """Whole, and so the same in any layout. It is drawn as NeMo draws it, and the second matrix starts at zero."""
    generator = torch.Generator().manual_seed(int(digest(seed, layer, target)[:15], 16))
    return torch.nn.init.xavier_normal_(torch.empty(rank, inputs), generator=generator)
