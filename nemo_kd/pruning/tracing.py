"""How the blocks of a layer are wired, found by watching one pass through it."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from nemo_kd.backends import anatomy
from nemo_kd.backends.hollow import Experts
from nemo_kd.pruning.stack import Flow, Stack


@dataclass(frozen=True, kw_only=True)
class Part:
    """A block, or a layer's experts, by the names of modules within the layer."""

    readers: list[str]  # which all have one input
    writer: str | None = None
    experts: Experts | None = None
    post_norm: str | None = None  # on what it writes
    next_reader: str | None = None  # of the hidden state, once this has been added to it. `None` is the next layer.


class ModuleCall(NamedTuple):
    name: str
    module: nn.Module
    given: Any
    returned: list[Any]


@contextlib.contextmanager
def calls_in(root: nn.Module) -> Iterator[list[ModuleCall]]:
    """In the order in which they begin. They hold copies, as some layers go on to change a tensor in place."""
    calls: list[ModuleCall] = []

    def begin(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(ModuleCall(name, module, _copy(anatomy.state_in(args, kwargs)), []))

    def end(module: nn.Module, _: object, output: Any) -> None:
        next(call for call in reversed(calls) if call.module is module).returned.append(_copy(anatomy.first(output)))

    with contextlib.ExitStack() as stack:
        for name, module in list(root.named_modules())[1:]:
            stack.enter_context(module.register_forward_pre_hook(partial(begin, name), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(end, prepend=True))
        yield calls


def parts_of(stack: Stack, index: int, flow: Flow) -> list[Part]:
    """In the order of the pass."""
    layer, width = stack.layers[index], stack.hollow.width
    with calls_in(layer) as calls:
        stack.run(index, flow)
    counts = collections.Counter(call.name for call in calls)
    calls = [call for call in calls if counts[call.name] == 1 and isinstance(call.given, Tensor)]
    order = {call.name: place for place, call in enumerate(calls)}
    blocks = [block for block in anatomy.blocks(layer, width) if block.writer in order]
    last_mixer = max((order[block.writer] for block in blocks if not block.is_mlp), default=-1)
    last = max((order[block.writer] for block in blocks), default=-1)

    def is_a_state(call: ModuleCall) -> bool:
        return call.given.numel() == flow.batch.tokens.numel() * width and call.given.size(-1) == width

    parts: dict[int, Part] = {}
    if experts := stack.hollow.experts(layer):
        router = anatomy.router_name(layer, width)
        last = max(last, place := order.get(anatomy.experts_name(layer) or "", len(calls)))
        parts[place] = Part(readers=[router] if router in order else [], experts=experts)
    for block in blocks:
        place, called = order[block.writer], sorted(filter(order.__contains__, block.readers), key=order.__getitem__)
        written, later = calls[place].returned, calls[place + 1 :]
        norm = _first(later, lambda call: has_a_gain(call.module) and _is_among(call.given, written))  # noqa: B023
        written = written + (norm.returned if norm else [])
        following = _first(later, lambda call: is_a_state(call) and not _is_among(call.given, written))  # noqa: B023
        parts[place] = Part(
            readers=[name for name in called if _is_among(calls[order[name]].given, [calls[order[called[0]]].given])],
            writer=block.writer,
            post_norm=norm.name if norm else None,
            next_reader=following.name if following and place <= last_mixer and place < last else None,
        )
    return [parts[place] for place in sorted(parts)]


def has_a_gain(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and isinstance(getattr(module, "weight", None), nn.Parameter)


def _first(calls: list[ModuleCall], is_wanted: Callable[[ModuleCall], bool]) -> ModuleCall | None:
    return next(filter(is_wanted, calls), None)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else None


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor.flatten().equal(other.flatten()) for other in others)
