"""Finding the parts of a model of any family, in either backend's modules. It reads no weight's values."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

_TOWER = re.compile(r"vision|visual|audio|image|multi_modal|multimodal")
# What families call the matrix by which a block writes to the hidden state.
_OF_MLPS = ("down_proj", "linear_fc2", "fc2", "w2", "fc_out", "output_linear", "dense_4h_to_h", "layer_2")
_WRITERS = (*_OF_MLPS, "o_proj", "out_proj", "linear_proj", "dense", "c_proj", "Wo", "linear_out")
_NEVER_A_BLOCK = re.compile(r"(^|\.)experts\.|norm\.|cross_attn|crossattention|encoder_attn")
_IN_BERT = {"output.dense": "intermediate", "attention.output.dense": "attention.self"}  # where the readers are


class Block(NamedTuple):
    """Attention, a recurrence or an MLP, by names within its layer. It reads the hidden state, and writes back."""

    readers: list[str]
    writer: str
    is_mlp: bool

    @property
    def owner(self) -> str:
        return self.writer.rpartition(".")[0]


def is_in_a_tower(name: str) -> bool:
    """Whether only images or sound pass through the module or the tensor of this name."""
    return bool(_TOWER.search(name))


def layers_name(model: nn.Module) -> str | None:
    """That of the list of its text's layers. A few families have no single one."""
    lists = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and any(next(each.children(), None) for each in module)
    ]
    outermost = [
        name for name in lists if not is_in_a_tower(name) and not name.startswith(tuple(f"{n}." for n in lists))
    ]
    return outermost[0] if len(outermost) == 1 else None


def layers_of(model: nn.Module) -> list[nn.Module]:
    return list(model.get_submodule(name).children()) if (name := layers_name(model)) else []


def is_transposed(linear: nn.Module) -> bool:
    return type(linear).__name__ == "Conv1D"  # GPT-2's


def matrix(linear: Any) -> Tensor:
    """A view of its weight, as [outputs, inputs]."""
    return linear.weight.T if is_transposed(linear) else linear.weight


def linears(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, each in module.named_modules():
        is_named_so = "Linear" in type(each).__name__ or is_transposed(each)
        if is_named_so and getattr(getattr(each, "weight", None), "ndim", 0) == 2:
            yield name, each


def blocks(layer: nn.Module, width: int) -> list[Block]:
    """`width` is that of the hidden state. Routed experts are no blocks."""
    shapes = {name: matrix(linear).shape for name, linear in linears(layer) if not _NEVER_A_BLOCK.search(name)}
    writers = [name for name in shapes if name.rpartition(".")[2] in _WRITERS and shapes[name][0] == width]
    if "intermediate.dense" in writers:
        writers.remove("intermediate.dense")
    found = []
    for writer in writers:
        owner, _, leaf = writer.rpartition(".")
        beside = (name for name in shapes if name.rpartition(".")[0] == _IN_BERT.get(writer, owner))
        readers = [name for name in beside if name not in writers and shapes[name][1] == width]
        found.append(Block(readers, writer, leaf in _OF_MLPS or owner == "mlp" or writer == "output.dense"))
    return found


def experts_name(layer: nn.Module) -> str | None:
    return next((name for name, _ in layer.named_modules() if name.rpartition(".")[2] == "experts"), None)


def are_stacked(experts: nn.Module | None) -> bool:
    """Whether a few tensors hold them all, under the names that transformers 5 has for most families."""
    return hasattr(experts, "has_gate")


def router_name(layer: nn.Module, width: int) -> str | None:
    """That of the module whose `weight` gives each expert's score."""
    if (experts := experts_name(layer)) is None:
        return None
    inside = re.escape(experts.removesuffix("experts")) + r"(gate|router)(\.\w+)?"
    shapes = ((name, getattr(getattr(each, "weight", None), "shape", ())) for name, each in layer.named_modules())
    return next((name for name, shape in shapes if re.fullmatch(inside, name) and shape[1:] == (width,)), None)


def linear_weights(layer: nn.Module, width: int) -> list[nn.Parameter]:
    """The matrices of its blocks and its experts, stacked or not. A router's is none of them."""
    router, experts = router_name(layer, width), experts_name(layer)
    found = [each.weight for name, each in linears(layer) if name != router]
    found += (
        [each for each in layer.get_submodule(experts).parameters(recurse=False) if each.ndim == 3] if experts else []
    )
    return list(dict.fromkeys(found))  # type: ignore[arg-type]


def first(output: Any) -> Tensor:
    """The hidden state among what a module returns."""
    return output[0] if isinstance(output, tuple | list) else output


def state_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The hidden state among what a module is given."""
    return args[0] if args else kwargs.get("hidden_states")
