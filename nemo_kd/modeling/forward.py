"""Running a chunk of a model on a micro-batch, without ever making its logits, and reading its paired layers."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_kd.errors import UserError
from nemo_kd.losses.targets import CappedHead, Head
from nemo_kd.modeling.attention import Attention
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import Slot, States
from nemo_kd.modeling.spec import ModelChunk


class LazyOutputLayer(tensor_parallel.ColumnParallelLinear):
    """Can hand over its input and its weight, for the fused head to multiply."""

    def __init__(self, layer: tensor_parallel.ColumnParallelLinear) -> None:
        super().__init__(
            layer.input_size,
            layer.output_size,
            config=layer.config,
            init_method=None,
            bias=False,
            gather_output=layer.gather_output,
            skip_weight_param_allocation=True,
            tp_group=layer.tp_group,
        )
        self.weight, self._cap = layer.weight, getattr(layer.config, "final_logit_softcapping", None)

    def forward(self, hidden: Tensor, weight: Tensor | None = None, rows: Tensor | None = None, **options: Any) -> Any:
        """With `rows`, a `Head` of those tokens; without, the logits as usual.

        It has to be this call that reaches for the weight: an overlapped parameter gather waits in its pre-hook.
        """
        if rows is None:
            logits, bias = super().forward(hidden, weight, **options)
            return (logits / self._cap).tanh() * self._cap if self._cap else logits, bias
        # Either way, the backward pass adds up the gradients from each rank's share of the vocabulary.
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.tp_group)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)
        head = Head(hidden.flatten(0, 1).index_select(0, rows), self.weight if weight is None else weight)
        return CappedHead(*head, self._cap) if self._cap else head


def run_layers(chunk: ModelChunk, received: Tensor | None, batch: Batch) -> Tensor:
    """From the tokens, or from the state that the stage before has sent, up to the output layer."""
    chunk.decoder.set_input_tensor(received)
    hidden = chunk.embedding(batch.tokens, batch.positions) if chunk.pre_process else None
    return chunk.decoder(hidden, attention_mask=_mask(chunk, batch), rotary_pos_emb=_angles(chunk, batch))


def run_output_layer(chunk: ModelChunk, hidden: Tensor, batch: Batch) -> Head:
    return chunk.output_layer(hidden, weight=output_weight(chunk), rows=batch.counted)


def output_weight(chunk: ModelChunk) -> Tensor | None:
    """The embedding, if the output layer is tied to it."""
    return chunk.shared_embedding_or_output_weight() if chunk.share_embeddings_and_output_weights else None


def _mask(chunk: ModelChunk, batch: Batch) -> Tensor | None:
    if batch.example_lengths is not None and not all(
        isinstance(getattr(getattr(layer, "self_attention", None), "core_attention", None), Attention)
        for layer in chunk.decoder.layers
    ):
        raise UserError("The data packs several examples into a sequence, and these layers can't keep them apart.")
    return batch.example_lengths


def _angles(chunk: ModelChunk, batch: Batch) -> Tensor | None:
    if chunk.position_embedding_type != "rope":
        return None
    length = batch.tokens.size(1) * chunk.config.context_parallel_size
    if batch.example_lengths is None:
        return chunk.rotary_pos_emb(length)
    return chunk.rotary_pos_emb(length, packed_seq=True)[:, 0][batch.positions.T]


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
