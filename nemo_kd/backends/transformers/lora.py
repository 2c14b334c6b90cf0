"""LoRA on a student that `transformers` runs. It has the arithmetic and the checkpoints of `modeling/lora.py`."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from nemo_kd.backends import anatomy
from nemo_kd.backends.transformers.architecture import TransformersArchitecture
from nemo_kd.backends.transformers.costs import adapted_linears
from nemo_kd.checkpoints.scratch import first_matrix
from nemo_kd.errors import UserError
from nemo_kd.losses.head import TrainedRows
from nemo_kd.modeling.lora import Adapter, AddAdapters, TokenRows, looked_up, unmerged

_UNSPLIT = SimpleNamespace(sequence_parallel=False)


def add_adapters(model: Any, arch: TransformersArchitecture, wanted: AddAdapters) -> None:
    """The readers of one block share their first matrix, as they do where Megatron fuses them."""
    model.requires_grad_(False)
    for layer, target, linears in adapted_linears(model, arch, wanted.lora):
        inputs = anatomy.matrix(linears[0]).size(1)
        first = nn.Parameter(
            first_matrix(wanted.lora.rank or 0, inputs, wanted.seed, layer, target).to(linears[0].weight)
        )
        for linear in linears:
            linear.lora = Adapter(first.data, len(anatomy.matrix(linear)), wanted.lora.scale, 0, _UNSPLIT)
            linear.lora.a = first
            linear.register_forward_hook(lambda linear, inputs, output: output + linear.lora(inputs[0]), prepend=True)
            linear.register_load_state_dict_pre_hook(unmerged)
    if not wanted.tokens:
        return
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for table in [embedding] if embedding.weight is head.weight else [embedding, head]:
        table.lora = TokenRows(table.weight, wanted.tokens, "weight", "lora")
    embedding.register_forward_hook(partial(_looked_up, head))


def check_adapters(model: nn.Module, reached: set[nn.Parameter]) -> None:
    for name, linear in anatomy.linears(model):
        if isinstance(adapter := getattr(linear, "lora", None), Adapter) and adapter.b not in reached:
            raise UserError(f"LoRA can't adapt {name}, which the model doesn't call. Change student.lora.targets.")


def adapter_state(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds in place of each adapted weight, and beside it."""
    state: dict[str, Any] = {}
    for name, module in model.named_modules():
        if isinstance(adapter := getattr(module, "lora", None), TokenRows):
            adapter()  # copies them into the weight
        elif isinstance(adapter, Adapter):
            merged = adapter.merged_into(anatomy.matrix(module))
            merged = merged.T.contiguous() if anatomy.is_transposed(module) else merged
            state |= {f"{name}.weight": merged, f"{name}.lora.base": module.weight, f"{name}.lora.a": adapter.a}
    return state


def output_rows(model: Any) -> TrainedRows | None:
    owners = (model.get_output_embeddings(), model.get_input_embeddings())
    return next((owner.lora.for_head() for owner in owners if hasattr(owner, "lora")), None)


def _looked_up(head: Any, embedding: Any, inputs: tuple[Tensor], frozen: Tensor) -> Tensor:
    if hasattr(head, "lora"):
        head.lora()  # whatever multiplies the output layer has just looked tokens up
    scale = getattr(embedding, "embed_scale", 1)
    return looked_up(embedding.lora, inputs[0], frozen, scale.to(frozen.dtype) if isinstance(scale, Tensor) else scale)
