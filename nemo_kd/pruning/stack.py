"""A model of either backend, run one layer at a time, with only that layer's weights in memory.

Weights, states and logits are fp32: bf16 is hundreds of times slower on many CPUs, and only some gain by it in layers.
The model's own forward pass supplies each layer's other arguments, such as masks and rotary angles: it runs once for
each batch, with a stand-in for every layer that only notes what it is given.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_kd.backends import anatomy, backend_of
from nemo_kd.backends.hollow import HollowModel
from nemo_kd.checkpoints import Model
from nemo_kd.errors import UserError
from nemo_kd.losses.products import rounded_products
from nemo_kd.portable.transfers import to_device
from nemo_kd.pruning.calibration import Documents

Call = tuple[tuple[Any, ...], dict[str, Any]]
_HOST_BYTES = 2 * 2**30  # of weights that stay in a CPU's memory while the model generates


@dataclass(frozen=True)
class Flow:
    """A batch on its way through the layers."""

    batch: Documents
    state: Tensor  # as the layers pass it on
    calls: dict[int, Call]
    real: Tensor  # which of the flattened positions are no padding, in the order of the documents

    def rows(self, tensor: Tensor) -> Tensor:
        """As [tokens, width]."""
        return tensor.reshape(self.batch.tokens.numel(), -1)[self.real]

    def at(self, state: Tensor) -> "Flow":
        return replace(self, state=state)

    def branch(self) -> "Flow":
        """With its own copy of what layers hand on beside the state, such as Gemma 4's shared keys."""
        copies: dict[int, Any] = {}

        def own(value: Any) -> Any:
            return copies.setdefault(id(value), copy.copy(value)) if isinstance(value, MutableMapping) else value

        calls = self.calls.items()
        return replace(
            self, calls={at: (tuple(map(own, a)), {k: own(v) for k, v in kw.items()}) for at, (a, kw) in calls}
        )


class _Reached(Exception):
    pass


class Stack:
    def __init__(self, model: Model) -> None:
        self.model, self.arch = model, model.architecture
        self.hollow: HollowModel = backend_of(self.arch).hollow(self.arch)
        self.module = self.hollow.module.eval()
        self.layers = anatomy.layers_of(self.module)
        self._device = torch.device(torch.cuda.current_device())
        self._give_places()
        self.names: dict[Tensor, str] = {weight: name for name, weight in self.module.named_parameters()}
        in_layers = {weight for layer in self.layers for weight in layer.parameters()}
        self._load(w for w, name in self.names.items() if w not in in_layers and not anatomy.is_in_a_tower(name))
        self._loaded: set[int] = set()
        self._resident, self._returned = 0, dict[int, Any]()
        self._stand_in: Callable[[int, Call], Tensor] | None = None
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._call, index, layer.forward)
        self._check()

    @contextlib.contextmanager
    def loaded(self, index: int) -> Iterator[Any]:
        layer, was_loaded = self.layers[index], index in self._loaded
        if not was_loaded:
            self._load(layer.parameters())
            self._loaded.add(index)
        try:
            yield layer
        finally:
            if not was_loaded and index >= self._resident:
                self._free(index)

    @contextlib.contextmanager
    def keeping_what_fits(self) -> Iterator[None]:
        """For many passes over a few tokens, where the other layers are read again for each pass."""
        self._resident = room() // (4 * max(sum(map(Tensor.numel, layer.parameters())) for layer in self.layers))
        try:
            yield
        finally:
            self._resident = 0
            for index in list(self._loaded):
                self._free(index)

    def start(self, batch: Documents) -> Flow:
        """Before the first layer."""
        calls: dict[int, Call] = {}

        def note(index: int, call: Call) -> Tensor:
            calls[index] = call
            return anatomy.state_in(*call)

        self._with_stand_ins(note, batch)
        state, (count, length) = anatomy.state_in(*next(iter(calls.values()))), batch.tokens.shape
        places = torch.arange(count * length)
        places = places.view(length, count).T if self.hollow.is_sequence_first else places.view(count, length)
        return Flow(
            batch, state, {index: _given(call, None) for index, call in calls.items()}, to_device(places[batch.real])
        )

    def run(self, index: int, flow: Flow) -> Flow:
        if index not in flow.calls:  # a layer that only images need
            return flow
        args, kwargs = _given(flow.calls[index], flow.state.clone())  # some layers add in place
        return flow.at(anatomy.first(self.layers[index](*args, **kwargs)))

    def run_all(self, layers: Iterable[int], flows: list[Flow]) -> list[Flow]:
        """The list changes in place, so no state is held twice."""
        for index in layers:
            with self.loaded(index):
                for at, flow in enumerate(flows):
                    flows[at] = self.run(index, flow)
        return flows

    def watch(self, index: int, flow: Flow, names: Iterable[str], until: str | None = None) -> dict[str, Tensor]:
        """The inputs of these of the layer's modules, as rows. "" is the layer's output, unless it ends at `until`."""
        seen: dict[str, Tensor] = {}

        def keep(name: str, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen[name] = flow.rows(anatomy.state_in(args, kwargs))
            if name == until:
                raise _Reached

        with contextlib.ExitStack() as stack, contextlib.suppress(_Reached):
            for name in filter(None, {*names, until}):
                module = self.layers[index].get_submodule(name)
                stack.enter_context(module.register_forward_pre_hook(partial(keep, name), with_kwargs=True))
            seen[""] = self.run(index, flow).state
        return seen

    def final(self, flow: Flow) -> Tensor:
        """What the output layer reads, as rows, if the flow has passed the last layer."""
        return flow.rows(self._with_stand_ins(lambda *_: flow.state.clone(), flow.batch))

    def at_loss_tokens(self, flows: list[Flow]) -> Tensor:
        return torch.cat([self.final(flow)[to_device(flow.batch.loss_mask[flow.batch.real])] for flow in flows])

    def predict(self, batches: list[Documents]) -> Tensor:
        """What the output layer reads at their loss tokens."""
        return self.at_loss_tokens(self.run_all(range(len(self.layers)), list(map(self.start, batches))))

    def logits(self, final: Tensor, entries: Tensor | slice = slice(None)) -> Tensor:
        head = self.hollow.head(final)
        products, cap = F.linear(head.hidden, head.weight[entries]), getattr(head, "cap", None)
        return (products / cap).tanh() * cap if cap else products

    def likeliest(self, final: Tensor, count: int) -> Tensor:
        """The vocabulary's entries that are likeliest anywhere. A small model's whole head outweighs its layers."""
        peaks = torch.stack([self.logits(rows).softmax(-1).amax(0) for rows in final.split(256)]).amax(0)
        return peaks.topk(min(count, len(peaks))).indices

    def _call(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._stand_in:
            state, like = self._stand_in(index, (args, kwargs)), self._returned[index]
            return state if like is None else (state, *like)
        with self.loaded(index), rounded_products():
            result = forward(*args, **kwargs)
        self._returned.setdefault(index, None if isinstance(result, Tensor) else result[1:])
        return result

    def _with_stand_ins(self, stand_in: Callable[[int, Call], Tensor], batch: Documents) -> Tensor:
        self._stand_in = stand_in
        try:
            return self.hollow.final_states(batch.tokens)
        finally:
            self._stand_in = None

    def _check(self) -> None:
        tokens = torch.arange(1, 13).remainder(self.arch.vocab_size).view(2, 6)
        whole, batch = require_finite(self.hollow.final_states(tokens)), Documents(tokens, tokens >= 0, tokens >= 0)
        with contextlib.suppress(RuntimeError, TypeError, ValueError, AttributeError):
            (flow,) = self.run_all(range(len(self.layers)), [self.start(batch)])
            if torch.allclose(self.final(flow), flow.rows(whole), atol=2e-3 * whole.abs().max().item()):
                return
        raise UserError(
            f"A {type(self.module).__name__} can't be pruned, as its layers can't be run one at a time. Distil into a "
            "smaller model of the family instead (student.path)."
        )

    def _give_places(self) -> None:
        """On the device, where they take no memory until they are loaded."""
        for weight in self.module.parameters():
            vars(place := nn.Parameter(self._nothing(weight), requires_grad=False)).update(vars(weight))
            torch.utils.swap_tensors(weight, place)
        for name, buffer in self.module.named_buffers():
            buffer.data = self.model.tensors.get(name, buffer).to(self._device, buffer.dtype)

    def _load(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            weight.data = self.model.tensors[self.names[weight]].to(self._device, weight.dtype)

    def _free(self, index: int) -> None:
        self._loaded.remove(index)
        needed = {weight for other in self._loaded for weight in self.layers[other].parameters()}
        for weight in (weight for weight in self.layers[index].parameters() if weight not in needed):
            weight.data = self._nothing(weight)

    def _nothing(self, weight: Tensor) -> Tensor:
        return torch.zeros((), dtype=weight.dtype, device=self._device).expand(weight.shape)


def room() -> int:
    """The bytes of weights that may stay loaded."""
    if not torch.cuda.is_available():
        return _HOST_BYTES
    torch.cuda.empty_cache()  # what torch keeps of earlier tensors would count as taken
    return torch.cuda.mem_get_info()[0] // 2


def require_finite(state: Tensor) -> Tensor:
    if not torch.stack(state.aminmax()).isfinite().all():  # in one pass
        raise UserError("The model to prune computes NaN or infinity on the calibration data. Use another checkpoint.")
    return state


def _given(call: Call, state: Tensor | None) -> Call:
    args, kwargs = call
    return ((state, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": state})
