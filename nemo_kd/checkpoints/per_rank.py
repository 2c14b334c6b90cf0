"""Joining the state dicts that ranks saved one by one, as Megatron-LM and NeMo 1 do."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nemo_kd.architecture.tensors import split_axis
from nemo_kd.checkpoints.assemble import Shards
from nemo_kd.checkpoints.model import Names
from nemo_kd.checkpoints.names import flatten, is_weight, naming_of, to_local
from nemo_kd.checkpoints.quantizers import with_input_factors
from nemo_kd.checkpoints.storage.stored import Stored
from nemo_kd.errors import UserError

_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_EXPERT = re.compile(r"(?<=\.local_experts\.)\d+")


class Coordinates(NamedTuple):
    tp: int
    pp: int
    ep: int


def model_chunks(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Under interleaving a rank holds `model0`, `model1` and so on."""
    return [content[key] for key in itertools.takewhile(content.__contains__, map("model{}".format, itertools.count()))]


def join_ranks(
    ranks: Mapping[Coordinates, list[dict[str, Any]]], where: object
) -> tuple[dict[str, list[Shards]], Names]:
    """`ranks` holds the model chunks of every rank. Layers and experts get their global indices."""
    tp, pp, ep = (1 + max(axis) for axis in zip(*ranks, strict=True))
    if len({len(chunks) for chunks in ranks.values()}) > 1:
        raise UserError(f"{where}: the ranks hold different numbers of chunks. They come from different checkpoints.")
    tensors: dict[str, list[Shards]] = {}
    first_layer = 0
    for chunk, stage in itertools.product(range(len(ranks[Coordinates(0, 0, 0)])), range(pp)):
        for expert_rank in range(ep):
            held = [_weights(ranks[Coordinates(rank, stage, expert_rank)][chunk]) for rank in range(tp)]
            names = dict.fromkeys(itertools.chain(*held))
            layers, experts = _count(_LAYER, names), _count(_EXPERT, names)
            for name in names:
                whole_name = _shift(_EXPERT, _shift(_LAYER, name, first_layer), expert_rank * experts)
                if absent := [rank for rank in range(tp) if name not in held[rank]]:
                    raise UserError(f"{where}: tensor-parallel rank {absent[0]} of stage {stage} lacks {whole_name}.")
                if split_axis(name) is None:
                    copies: list[Shards] = [[copy] for weights in held for copy in weights[name]]
                else:
                    copies = list(zip(*(weights[name] for weights in held), strict=False))
                tensors.setdefault(whole_name, []).extend(copies)
        first_layer += layers
    return tensors, naming_of(key for chunks in ranks.values() for chunk in chunks for key, _ in flatten(chunk))


def _weights(state: dict[str, Any]) -> dict[str, list[Stored]]:
    stored = with_input_factors({key: value for key, value in flatten(state) if isinstance(value, Stored)})
    pairs = [(key, value) for key, value in stored.items() if is_weight(key)]
    ups = {key.replace("dense_h_to_4h_2", "dense_h_to_4h"): value for key, value in pairs if "dense_h_to_4h_2" in key}
    weights: dict[str, list[Stored]] = {}
    for key, value in pairs:
        if key in ups:  # NeMo 1's own layers keep the gate and the up projection apart
            value = Stored.concatenated([value, ups[key]])
        if "dense_h_to_4h_2" not in key:
            weights.setdefault(to_local(key), []).append(value)
    return weights


def _count(pattern: re.Pattern[str], names: Mapping[str, None]) -> int:
    return 1 + max((int(match[0]) for name in names if (match := pattern.search(name))), default=-1)


def _shift(pattern: re.Pattern[str], name: str, offset: int) -> str:
    return pattern.sub(lambda match: str(int(match[0]) + offset), name)
