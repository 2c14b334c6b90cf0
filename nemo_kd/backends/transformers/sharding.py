"""A frozen model's weights, cut over ranks that each run it on their own tokens, and gathered a layer at a time."""

import contextlib
import math
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from nemo_kd.backends import anatomy

_NO_LIMIT = timedelta(days=7)  # the supervisor ends a job that hangs


class WeightShards:
    """The ranks need not make the same passes: one that has finished lends its shards until all have.

    With no `groups`, the rank holds the model whole.
    """

    def __init__(self, groups: tuple[Any, Any] | None = None) -> None:
        """One group gathers the weights. The other says on the host who is at work, so that no rank waits for a GPU."""
        self._weights_group: Any = groups and groups[0]
        self._host_group: Any = groups and groups[1]
        self._rank: int = groups[0].rank() if groups else 0
        self.count: int = groups[0].size() if groups else 1
        self._shards: dict[nn.Parameter, Tensor] = {}
        self._units: list[nn.Module] = []
        self._round: Iterator[nn.Module] = iter(())

    @classmethod
    def over(cls, ranks: list[int], count: int) -> "WeightShards":
        """Each `count` of these ranks share a copy. All of the job's ranks call this."""
        mine = None
        for members in (ranks[start : start + count] for start in range(0, len(ranks), count) if count > 1):
            groups = dist.new_group(members, _NO_LIMIT), dist.new_group(members, _NO_LIMIT, "gloo")
            mine = groups if dist.get_rank() in members else mine
        return cls(mine)

    @contextlib.contextmanager
    def loading(self, *, on_host: bool = False) -> Iterator[None]:
        """Each weight goes to the device, or gives way to its shard there, as soon as it has been read."""
        device = torch.device("cpu" if on_host else torch.cuda.current_device())

        def place(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
            if weight is None or weight.is_meta or weight in self._shards:
                return
            if self.count == 1 or weight.ndim < 2 or not (weight.is_floating_point() or name == "fp8_codes"):
                weight.data = weight.data.to(device)
                return
            each = math.ceil(weight.numel() / self.count)
            mine = weight.data.flatten()[self._rank * each :][:each]
            self._shards[weight] = pad(mine, (0, each - len(mine))).to(device)
            self._free(weight)

        hook = nn.modules.module.register_module_parameter_registration_hook(place)
        with hook, mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):  # its threads would read far ahead
            yield

    def move_to_device(self, model: Any) -> None:
        """What has been loaded `on_host`, but for a vision tower."""
        self._shards = {weight: shard.cuda() for weight, shard in self._shards.items()}
        for name, weight in model.named_parameters():
            if weight in self._shards:
                self._free(weight)
            elif not anatomy.is_in_a_tower(name):
                weight.data = weight.data.cuda()

    def attach(self, model: Any) -> None:
        """The layers and an untied embedding stay sharded. The output layer is whole, as the loss multiplies it."""
        if self.count == 1:
            return
        embedding = model.get_input_embeddings()
        is_tied = embedding.weight is model.get_output_embeddings().weight
        self._units = [embedding] * (not is_tied) + anatomy.layers_of(model)
        inside = {weight for unit in self._units for weight in unit.parameters()}
        self.make_whole([weight for weight in model.parameters() if weight not in inside])
        self._shards = {weight: shard for weight, shard in self._shards.items() if weight in inside}
        self._hooks = [unit.register_forward_pre_hook(self._before, prepend=True) for unit in self._units]

    def detach(self) -> None:
        """Every rank then holds the model whole."""
        self.finish()
        self.make_whole(list(self._shards))
        for hook in self._hooks:
            hook.remove()
        self.count = 1

    def finish(self) -> None:
        """All the ranks call this after their passes, however many those were."""
        while self.count > 1 and self._begin_round(is_at_work=False):
            pass

    def _before(self, unit: nn.Module, _: object) -> None:
        if unit not in self._round:  # which goes on as far as that unit
            self._begin_round(is_at_work=True)
            assert unit in self._round

    def _begin_round(self, *, is_at_work: bool) -> bool:
        for _ in self._round:  # the others may need the rest of the last one
            pass
        dist.all_reduce(working := torch.tensor(int(is_at_work)), group=self._host_group)
        self._round = self._each_unit() if working else iter(())
        return bool(working)

    def _each_unit(self) -> Iterator[nn.Module]:
        """A unit is whole while it is the current one. While a layer runs, the next is on its way."""
        coming = None
        for unit, following in zip(self._units, [*self._units[1:], nn.Module()], strict=True):
            self._put_in_place(coming or self._gather(unit.parameters()))
            coming = None if isinstance(unit, nn.Embedding) else self._gather(following.parameters())
            yield unit
            for weight in filter(self._shards.__contains__, unit.parameters()):
                self._free(weight)

    def _gather(self, weights: Any) -> list[tuple[nn.Parameter, Tensor, Any]]:
        started = []
        for weight in filter(self._shards.__contains__, weights):
            whole = (shard := self._shards[weight].cuda()).new_empty(self.count * len(shard))
            started.append((weight, whole, dist.all_gather_into_tensor(whole, shard, self._weights_group, True)))
        return started

    def _put_in_place(self, gathered: list[tuple[nn.Parameter, Tensor, Any]]) -> None:
        for weight, whole, work in gathered:
            work.wait()
            weight.data = whole[: weight.numel()].view(weight.shape)

    def make_whole(self, weights: list[nn.Parameter]) -> None:
        for weight in weights:
            self._put_in_place(self._gather([weight]))
            self._shards.pop(weight, None)

    def _free(self, weight: nn.Parameter) -> None:
        """NaN takes its place, so that a use outside its layer can't pass unseen."""
        nan = torch.nan if weight.is_floating_point() else 0xFF  # which is FP8's
        weight.data = self._shards[weight].new_full((), nan).expand(weight.shape)
