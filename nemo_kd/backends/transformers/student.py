"""A student that `transformers` runs, inside a module that Megatron's data parallelism and optimizer take."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import make_sharded_tensor_for_checkpoint
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint

from nemo_kd.backends import anatomy
from nemo_kd.backends.base import ModelFiles, TrainedModel
from nemo_kd.backends.sampling import Generator
from nemo_kd.backends.transformers import lora
from nemo_kd.backends.transformers.architecture import TransformersArchitecture, blaming, routers, stored_state
from nemo_kd.backends.transformers.generator import TransformersGenerator
from nemo_kd.backends.transformers.model import examples_of, taps_for
from nemo_kd.backends.transformers.running import Tap, TransformersModel
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError
from nemo_kd.losses import Head
from nemo_kd.losses.head import TrainedRows
from nemo_kd.modeling.balancing import with_router_loss
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.lora import AddAdapters
from nemo_kd.modeling.payload import ROUTER_LOSS, STUDENT, Slot, States
from nemo_kd.modeling.spec import ModelChunk, ModelSpec, config_in_layout


class TransformersStudent(TrainedModel):
    def __init__(self, files: ModelFiles, run: RunConfig) -> None:
        assert isinstance(files.architecture, TransformersArchitecture)
        self._files, self._arch, self._run = files, files.architecture, run
        self.config = config_in_layout(self._arch, run.parallel, files.dtype, run.data.seq_length)
        self.balances_experts = self._arch.balances_experts

    def build(self, spec: ModelSpec, strategy: Any) -> list[ModelChunk]:
        # An overlap needs each weight to be used by its own module's call, and in the same order on every rank.
        strategy.ddp_config.overlap_grad_reduce = strategy.ddp_config.overlap_param_gather = False
        assert self._files.weights
        self._model = model = TransformersModel.load(self._arch, self._files.weights, self._files.dtype, frozen=False)
        module, width = model.module, self._arch.state_width
        for transform in spec.transforms:
            assert isinstance(transform, AddAdapters)
            lora.add_adapters(module, self._arch, transform)
        if spec.transforms:
            lora.check_adapters(module, _reached_by_text(model))
        else:  # the others, such as a vision tower's, stay frozen, or weight decay would change them
            module.requires_grad_()
            reached = _reached_by_text(model)
            for weight in module.parameters():
                weight.requires_grad_(weight in reached)
        for table in (each for each in module.modules() if isinstance(each, nn.Embedding)):
            if len(table.weight) >= self._arch.vocab_size:
                table.padding_idx = None  # its row would get no gradient, though chats often end with that token
        for part in _recomputed(module, width, self._run.parallel.recompute):
            part.forward = partial(_checkpointed, part.forward)
        balanced = routers(module, width) if self.balances_experts else []
        self._routers = {Slot("student", f"router {index}"): each for index, each in enumerate(balanced)}
        self._taps = taps_for(model, STUDENT, spec.paired)
        self._chunk = _Chunk(self.config, model)
        model.remember()
        return [self._chunk]

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        scored = self._routers if self._chunk.training else {}
        taps = self._taps | {slot: Tap(router, True) for slot, router in scored.items()}
        tokens = batch.columns["tokens"].cpu()[:, : len(batch.loss_mask)]
        found = self._model.states(tokens, list(examples_of(batch)), taps)
        if logits := [_scores(router, found.pop(slot)) for slot, router in scored.items()]:
            weight = self._run.student.router_weight
            found[STUDENT], loss = with_router_loss(found[STUDENT], logits, batch, self._arch.moe_router_topk, weight)
            found[ROUTER_LOSS] = loss / len(logits)
        return found

    def head(self, states: States, batch: Batch) -> Head:
        return self._chunk.output_layer(states[STUDENT].flatten(0, 1).index_select(0, batch.counted))

    def trained_rows(self) -> TrainedRows | None:
        if rows := lora.output_rows(self._model.module):
            columns, values = rows
            return TrainedRows(columns, pad(values, (0, self._model.weight().size(1) - values.size(1))))
        return None

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return TransformersGenerator(self._model, vocab_size, stop_tokens, batch_size)

    def paired_layers(self, chunk: int) -> list[str]:
        return [slot.layer for slot in self._taps if slot.layer]


class _Chunk(MegatronModule):
    pre_process = post_process = True
    share_embeddings_and_output_weights = False  # which Megatron asks only about two pipeline stages
    model_type, vp_stage = ModelType.encoder_or_decoder, None

    def __init__(self, config: Any, model: TransformersModel) -> None:
        super().__init__(config)
        self.transformers = module = model.module  # checkpoints hold its tensors under this name
        self.output_layer = _LazyHead(model)
        # Megatron would cast what has to stay in fp32, such as RoPE's rates, and Lightning would turn dropout on.
        module._apply = module.train = lambda *_, **__: module
        module.sharded_state_dict = partial(_sharded, module)
        module.register_load_state_dict_pre_hook(_with_tied_weights)

    def set_input_tensor(self, received: object) -> None:
        """There is one stage."""


class _LazyHead(nn.Module):
    def __init__(self, model: TransformersModel) -> None:
        super().__init__()
        self._model = model

    def forward(self, final: Tensor) -> Head:
        return self._model.head(final, self._model.weight())


def _sharded(module: nn.Module, prefix: str = "", *_: object, **__: object) -> dict[str, Any]:
    tensors = stored_state(module) | lora.adapter_state(module)
    return {prefix + name: make_sharded_tensor_for_checkpoint(each, prefix + name) for name, each in tensors.items()}


def _with_tied_weights(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A checkpoint holds each once, and torch looks for it under all of its names."""
    stored = {id(tensor): name for name, tensor in stored_state(module).items()}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if prefix + stored[id(tensor)] in state:
            state.setdefault(prefix + name, state[prefix + stored[id(tensor)]])


def _scores(router: Any, inputs: Tensor) -> Tensor:
    bias = getattr(router, "bias", None)
    return linear(inputs.float(), router.weight.float(), None if bias is None else bias.float())


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Even without gradients, `checkpoint` would read the random numbers' state, as no CUDA graph allows."""
    return (
        checkpoint(forward, *args, use_reentrant=False, **kwargs)
        if torch.is_grad_enabled()
        else forward(*args, **kwargs)
    )


def _recomputed(module: nn.Module, width: int, recompute: str) -> Iterator[Any]:
    for layer in anatomy.layers_of(module):
        if recompute == "full":
            yield layer
        elif recompute == "selective":
            parts = [block.owner for block in anatomy.blocks(layer, width) if block.is_mlp]
            yield from map(layer.get_submodule, filter(None, [*parts, anatomy.experts_name(layer)]))


def _reached_by_text(model: TransformersModel) -> set[nn.Parameter]:
    """The weights that get a gradient in a trial, and all of a layer's experts if some of them do."""
    with torch.enable_grad(), blaming(f"a backward pass through {model.name}"):
        head = model.head(model.final_states(torch.arange(1, 9)[None]), model.weight())
        (head.hidden.sum() + head.weight[0].sum()).backward()
    reached = {weight for weight in model.module.parameters() if weight.grad is not None}
    model.module.zero_grad()
    for layer in anatomy.layers_of(model.module):
        experts = layer.get_submodule(name).parameters() if (name := anatomy.experts_name(layer)) else ()
        if own := {weight for weight in experts if weight.requires_grad}:
            if not own & reached:
                raise UserError(f"transformers runs the experts of {model.name} without gradients. Upgrade it.")
            reached |= own
    return reached
