"""A model as its `config.json` describes it to `transformers`: its class, and its modules without their weights."""

import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.settings import Settings
from nemo_kd.architecture.tensors import multiplied_parameters, parameter_count, tensor_shapes, vocabulary_tensors
from nemo_kd.backends import anatomy
from nemo_kd.backends.hollow import without_weights
from nemo_kd.backends.transformers.resizing import EXPERT_COUNTS, resized_config
from nemo_kd.backends.transformers.respelling import config_in_4
from nemo_kd.checkpoints.storage.stored import write_json
from nemo_kd.errors import UserError, first_line

_NO_LIMIT = 2**20  # positions, for a model whose config names none
_POSITIONS = re.compile(r"\.(wpe|position_embeddings|embed_positions|positions_embed)$")
_COUNTS = re.compile(r"idx|index|layer_id|layer_num|layers|^_")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


@dataclass(frozen=True, kw_only=True)
class TransformersArchitecture(Architecture):
    """Of the inherited fields, only the sizes are set. `ffn_hidden_size` is 0 if no MLP was found."""

    backend = "transformers"

    model_type: str
    config_json: str = field(compare=False, repr=False)

    @property
    def skeleton(self) -> Any:
        """The model with no weights. It is shared, so change nothing in it."""
        return _skeleton(self.config_json)

    @property
    def state_width(self) -> int:
        """Between the layers. In a few families, the output layer reads another."""
        return setting(self.skeleton.config.get_text_config(), "hidden_size") or self.hidden_size

    @property
    def balances_experts(self) -> bool:
        return bool(self.num_moe_experts and routers(self.skeleton, self.state_width))

    @property
    def learned_positions(self) -> int | None:
        """How many tokens its table of positions allows, if it has one."""
        return _learned_positions(self.skeleton)

    @property
    def prunable_axes(self) -> tuple[str, ...]:
        layers = anatomy.layers_of(self.skeleton)
        experts = [layer.get_submodule(name) for layer in layers if (name := anatomy.experts_name(layer))]
        are_usual = all(map(anatomy.are_stacked, experts))
        axes = {"num_layers": True, "ffn_hidden_size": bool(self.ffn_hidden_size) and are_usual}
        axes["num_experts"] = bool(self.num_moe_experts) and are_usual
        return tuple(axis for axis, is_known in axes.items() if layers and is_known)

    @property
    def expert_groups(self) -> int:
        return _number(self.skeleton.config.get_text_config(), "n_group", "num_expert_groups") or 1

    @property
    def fewest_experts(self) -> int:
        """A router of groups scores each by its best two, and finds all its picks in the groups that it takes."""
        groups, taken = self.expert_groups, _number(self.skeleton.config.get_text_config(), "topk_group")
        return groups * max(-(-self.moe_router_topk // (taken or groups)), 1 + bool(taken))

    def class_and_config(self, values: dict[str, Any]) -> tuple[Any, Any]:
        """To build it from, with these values of its `config.json`."""
        kind, config = _class_and_config(Settings(values, "config.json"))
        if self.num_moe_experts and (self.ffn_hidden_size % 8 or self.state_width % 8):
            config._experts_implementation = "eager"  # the grouped product needs rows of a multiple of 16 bytes
        return kind, config

    def can_keep(self, layers: Sequence[int]) -> bool:
        """Whether a config describes these layers alone, each as it is now. A cache needs one that attends."""
        try:
            kept, own = anatomy.layers_of(self.resized(layers).skeleton), anatomy.layers_of(self.skeleton)
        except UserError:
            return False
        attends = [any(name.endswith("k_proj") for name, _ in layer.named_modules()) for layer in own]
        is_same = all([*_kind(layer)] == [*_kind(own[index])] for layer, index in zip(kept, layers, strict=True))
        return is_same and any(attends) == any(attends[index] for index in layers)

    def resized(self, layers: Sequence[int], **sizes: int) -> "TransformersArchitecture":
        changed = {axis: size for axis, size in sizes.items() if size != getattr(self, axis)}
        if not changed and len(layers) == self.num_layers:
            return self
        with blaming(f"a {self.model_type} of these sizes"), _in_silence():
            result = described(resized_config(self, layers, changed))
        for axis, size in {"num_layers": len(layers), **changed}.items():
            if getattr(result, axis) not in (size, None, 0):
                raise UserError(f"The config of a {self.model_type} has no key that is known to set its {axis}.")
        return result


@contextlib.contextmanager
def blaming(model: object) -> Iterator[None]:
    """`transformers` answers a config or files that it can't use with any kind of exception.

    Its bars are off meanwhile, as they would fill a log. Its own switch would also end those of downloads.
    """
    try:
        with mock.patch("transformers.utils.logging._tqdm_active", False):
            yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UserError(f"transformers can't run {model}: {first_line(error)}") from error


@contextlib.contextmanager
def _in_silence() -> Iterator[None]:
    """Most resized configs are only trials, whose warnings would mislead."""
    from transformers import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def load_config(settings: Settings) -> Any:
    """With the attention that computes the model as it was trained, and nothing that would fetch a kernel."""
    import transformers

    if transformers.__version__.startswith("4."):
        config = config_in_4(Settings(json.loads(json.dumps(settings.values)), settings.where))
    else:
        with tempfile.TemporaryDirectory() as folder:  # only from a file does AutoConfig choose the class by every key
            write_json(Path(folder, "config.json"), dict(settings.values))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config._experts_implementation = None
        if setting(config, "rescale_prenorm_residual"):  # for starting weights, but 5 applies it to Mamba's loaded ones
            config.rescale_prenorm_residual = False
    caps_scores = setting(config.get_text_config(), "attn_logit_softcapping")  # which SDPA silently leaves out
    config._attn_implementation = "sdpa" if model_class(config)._supports_sdpa and not caps_scores else "eager"
    if (quantization := getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        quantization["dequantize"] = True
    return config


def model_class(config: Any) -> Any:
    """The whole of a vision-language model, if that is what was saved."""
    import transformers

    causal, whole = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_whole = type(config) in whole and whole[type(config)].__name__ in (config.architectures or ())
    return whole[type(config)] if is_whole or type(config) not in causal else causal[type(config)]


def _class_and_config(settings: Settings) -> tuple[Any, Any]:
    """The class of a text model takes only that part of the config."""
    config = load_config(settings)
    kind, text = model_class(config), config.get_text_config()
    if kind.config_class is not type(text) or text is config:
        return kind, config
    text._attn_implementation = config._attn_implementation
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return kind, text


def setting(config: Any, *keys: str) -> Any:
    """The first of them that is set. Where the layers differ in it, that of the first layer."""
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    return next(filter(None, (getattr(config, key, None) for key in keys)), None)


def stored_state(model: nn.Module) -> dict[str, Tensor]:
    """The weights, and the buffers that are saved. A tied weight has its first name alone."""
    once = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name in once}


def routers(model: nn.Module, width: int) -> list[nn.Module]:
    """Those that a loss should balance. One with a bias for choosing experts is balanced by that, and needs none."""
    found = []
    for layer in anatomy.layers_of(model):
        has_bias = any("expert_bias" in name or "correction_bias" in name for name in layer.state_dict())
        if (name := anatomy.router_name(layer, width)) and not has_bias:
            found.append(layer.get_submodule(name))
    return found


def described(values: dict[str, Any], where: object = "config.json") -> TransformersArchitecture:
    load_config(Settings(values, where))  # for its messages, which name the file
    model = _skeleton(config_json := json.dumps(values))
    text, (rows, width) = model.config.get_text_config(), model.get_output_embeddings().weight.shape
    layers, heads = anatomy.layers_of(model), _number(text, "num_attention_heads") or 1
    experts: list[Any] = [layer.get_submodule(name) for layer in layers if (name := anatomy.experts_name(layer))]
    mlps = (
        anatomy.matrix(layer.get_submodule(block.writer)).size(1)
        for layer in layers
        for block in anatomy.blocks(layer, setting(text, "hidden_size") or width)
        if block.is_mlp
    )
    inner = [each.down_proj.size(1 if each.is_transposed else 2) for each in experts if anatomy.are_stacked(each)]
    of_experts = getattr(text, "ffn_config", text)  # DBRX's
    return TransformersArchitecture(
        model_type=values["model_type"],
        config_json=config_json,
        num_layers=len(layers) or _number(text, "num_hidden_layers") or 1,
        hidden_size=width,
        ffn_hidden_size=next(iter(inner), 0) or next(mlps, 0),
        num_attention_heads=heads,
        num_query_groups=_number(text, "num_key_value_heads") or heads,
        kv_channels=_number(text, "head_dim") or width // heads,
        vocab_size=min(rows, len(model.get_input_embeddings().weight)),
        max_positions=_learned_positions(model) or max(_number(text, "max_position_embeddings") or 0, 0) or _NO_LIMIT,
        share_embeddings_and_output_weights=model.get_input_embeddings().weight is model.get_output_embeddings().weight,
        num_moe_experts=_number(of_experts, *EXPERT_COUNTS) if experts else None,
        moe_router_topk=_number(of_experts, *_ACTIVE_EXPERTS) or 1,
    )


def _learned_positions(model: nn.Module) -> int | None:
    """OPT's table starts with unused rows, and RoBERTa's counts from its padding's id."""
    for name, table in model.named_modules():
        if isinstance(table, nn.Embedding) and _POSITIONS.search(name) and not anatomy.is_in_a_tower(name):
            unused = getattr(table, "offset", 0) if table.padding_idx is None else table.padding_idx + 1
            return table.num_embeddings - unused
    return None


def _kind(layer: nn.Module) -> Iterator[object]:
    """Its modules, their shapes and their switches, apart from what counts layers."""
    for name, module in layer.named_modules():
        yield name, type(module), [weight.shape for weight in module.parameters(recurse=False)]
        switches = ((key, value) for key, value in vars(module).items() if isinstance(value, int | str | None))
        yield [(key, value) for key, value in switches if not _COUNTS.search(key)]


def _number(config: Any, *keys: str) -> int | None:
    value = setting(config, *keys)
    value = max(value) if isinstance(value, list | tuple) else value  # one for each layer
    return value if isinstance(value, int) else None


@functools.lru_cache(maxsize=16)
def _skeleton(config_json: str) -> Any:
    kind, config = _class_and_config(Settings(json.loads(config_json), "config.json"))
    with contextlib.suppress(NotImplementedError), torch.device("meta"):
        return kind._from_config(config)
    with without_weights():  # slower, for a class that reads its own buffers as it is built
        return kind._from_config(config)


@tensor_shapes.register
def _(arch: TransformersArchitecture) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in stored_state(arch.skeleton).items()}


@parameter_count.register
def _(arch: TransformersArchitecture) -> int:
    return arch.skeleton.num_parameters()


@multiplied_parameters.register
def _(arch: TransformersArchitecture) -> float:
    model, active = arch.skeleton, arch.moe_router_topk / (arch.num_moe_experts or arch.moe_router_topk)
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    head = model.get_output_embeddings().weight
    return head.numel() + sum(
        weight.numel() * (active if ".experts." in name else 1)
        for name, weight in model.named_parameters()
        if id(weight) not in tables and weight is not head and not anatomy.is_in_a_tower(name)
    )


@vocabulary_tensors.register
def _(arch: TransformersArchitecture) -> tuple[str, str]:
    model = arch.skeleton
    names = {id(weight): name for name, weight in model.named_parameters()}
    return names[id(model.get_input_embeddings().weight)], names[id(model.get_output_embeddings().weight)]
