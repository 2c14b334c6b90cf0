"""Reading the outputs of paired layers, with their gradients, under activation recompute too."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.forward import run_layers
from nemo_kd.modeling.payload import Slot, States


def find_layer(chunk: nn.Module, name: str) -> nn.Module | None:
    """The module that a name with a global layer index means, if this chunk of the model holds it."""
    root: nn.Module | None = chunk
    if match := re.fullmatch(r"decoder\.layers\.(\d+)\.?(.*)", name):
        layers = chunk.get_submodule("decoder.layers").children()
        root = next((layer for layer in layers if layer.layer_number == int(match[1]) + 1), None)
        name = match[2]
    elif name == "decoder.final_layernorm" and hasattr(chunk.get_submodule("decoder"), "final_norm"):
        name = "decoder.final_norm"  # in a Mamba stack
    try:
        return None if root is None else root.get_submodule(name)
    except AttributeError:
        return None


class ActivationHooks:
    """Hooks on those of the named layers that one chunk of a model holds.

    A recomputed layer first runs without gradients, so its output leads nowhere. `connect` ties such outputs to the
    chunk's result, which makes their gradients arrive before the layer runs again; the hook then adds them in.
    """

    def __init__(self, chunk: nn.Module, names: Iterable[str]) -> None:
        layers = {name: find_layer(chunk, name) for name in names}
        self._names = {layer: name for name, layer in layers.items() if layer is not None}
        self._outputs: dict[str, Tensor] | None = None
        self._gradients: dict[str, Tensor] = {}
        for layer in self._names:
            layer.register_forward_hook(self._hook)

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    @contextmanager
    def recording(self) -> Iterator[dict[str, Tensor]]:
        self._outputs = {}
        try:
            yield self._outputs
        finally:
            self._outputs = None

    def connect(self, result: Tensor, outputs: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        loose = {name: output for name, output in outputs.items() if not output.requires_grad}
        if not loose or not result.requires_grad:
            return result, outputs
        result, *tied = _Bridge.apply(self._gradients, list(loose), result, *loose.values())
        return result, outputs | dict(zip(loose, tied, strict=True))

    def _hook(self, layer: nn.Module, inputs: object, result: Any) -> Any:
        name = self._names[layer]
        if isinstance(result, tuple) and result[1] is not None:
            result = (result[0] + result[1], None)  # a bias that Megatron would add later is part of the output
        output = result[0] if isinstance(result, tuple) else result
        if self._outputs is not None:
            # Megatron frees the storage of some outputs that it will recompute.
            self._outputs[name] = output if output.requires_grad else output.clone()
        elif (extra := self._gradients.pop(name, None)) is not None:
            output.register_hook(lambda gradient: gradient + extra)
        return result


def advance(chunk: nn.Module, hooks: ActivationHooks, slot: Slot, states: States, batch: Batch) -> States:
    """Run one model's chunk. Returns its hidden state and its paired outputs."""
    with hooks.recording() as outputs:
        hidden = run_layers(chunk, states.get(slot), batch)
    hidden, outputs = hooks.connect(hidden, outputs)
    return {slot: hidden} | {Slot(slot.model, name): output for name, output in outputs.items()}


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: dict[str, Tensor], names: list[str], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients, ctx.names = gradients, names
        return tensors

    @staticmethod
    def backward(ctx: Any, result_gradient: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.gradients.update(zip(ctx.names, gradients, strict=True))
        return None, None, result_gradient, *(None for _ in gradients)
