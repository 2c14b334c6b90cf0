"""Writing Hugging Face's weight files from tensors whose sizes are not known beforehand."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from nemo_kd.checkpoints.storage.safetensors_file import write_safetensors
from nemo_kd.checkpoints.storage.text import write_json

Tensors = dict[str, torch.Tensor]


def write_shards(folder: Path, groups: Iterable[Tensors], shard_bytes: int) -> None:
    """Only one shard is in memory at a time, so the files get their names once their number is known."""
    sizes = []
    for number, shard in enumerate(_shards(groups, shard_bytes)):
        write_safetensors(folder / str(number), shard)
        sizes.append({name: tensor.nbytes for name, tensor in shard.items()})
        shard.clear()
    if len(sizes) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    index: dict[str, str] = {}
    for number, names in enumerate(sizes):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05d}-of-{len(sizes):05d}.safetensors")
        index |= dict.fromkeys(names, file.name)
    total = sum(sum(shard.values()) for shard in sizes)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": index})


def _shards(groups: Iterable[Tensors], shard_bytes: int) -> Iterator[Tensors]:
    shard: Tensors = {}
    for group in groups:
        if shard and sum(tensor.nbytes for tensor in (*shard.values(), *group.values())) > shard_bytes:
            yield shard
            shard = {}
        shard |= group
    yield shard
