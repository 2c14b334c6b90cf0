"""Which of ModelOpt's configs the compressed-tensors format can express, and in what terms."""

import math
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch

from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.portable.startup import import_megatron

QKV, PROJ, FC1, FC2 = "self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"
LINEAR_LAYERS = (QKV, PROJ, FC1, FC2)
INT8_PER_TOKEN = "INT8_PER_CHANNEL_PER_TOKEN_CFG"
SOURCES = {QKV: "input_layernorm", PROJ: QKV, FC1: "pre_mlp_layernorm", FC2: FC1}
_DEGREES = {"relu": 1, "squared_relu": 2}  # f(c·x) = c^degree · f(x), for any positive c


@dataclass(frozen=True)
class Scheme:
    """Symmetric rounding, with one scale for each block of `rows` × `columns` weights. `None` spans the matrix."""

    type: Literal["int", "float"]
    bits: int
    rows: int | None = 1
    columns: int | None = None
    inputs: Literal["tensor", "token"] | None = None  # one calibrated scale, or each token's own

    @property
    def name(self) -> str:
        return f"{'INT' if self.type == 'int' else 'FP'}{self.bits}"

    @property
    def largest(self) -> float:
        return 448.0 if self.type == "float" else 2.0 ** (self.bits - 1) - 1

    @property
    def format(self) -> str:
        return "pack-quantized" if self.bits < 8 else f"{self.type}-quantized"

    @property
    def weight_arguments(self) -> dict[str, Any]:
        """Without the library's optional keys, as a server with an older release of it refuses those."""
        if self.columns is None:
            return self._arguments("channel" if self.rows else "tensor")
        if self.rows == 1:
            return self._arguments("group") | {"group_size": self.columns}
        return self._arguments("block") | {"block_structure": [self.rows, self.columns]}

    @property
    def input_arguments(self) -> dict[str, Any] | None:
        return self._arguments(self.inputs) if self.inputs else None

    def _arguments(self, strategy: str) -> dict[str, Any]:
        numbers = {"type": self.type, "num_bits": self.bits, "symmetric": True}
        return numbers | {"strategy": strategy, "dynamic": strategy == "token"}

    def fitted(self, arch: Architecture, layer: str) -> "Scheme | None":
        """ModelOpt pads a matrix to whole blocks, and the format can't. Smaller blocks that repeat its scales do.

        `None` if they would be so small that their scales take back what packing saves.
        """
        if not (self.rows and self.columns):
            return self
        width = tensor_shapes(arch)[f"decoder.layers.0.{layer}.weight"][1]
        if width <= self.columns:
            return replace(self, rows=1, columns=None)
        columns = math.gcd(width, self.columns)
        return replace(self, rows=block_height(arch, self.rows), columns=columns) if columns >= 4 else None

    def unserved_blocks(self, arch: Architecture) -> list[str]:
        """The sizes that this student needs, and that vLLM's usual kernels don't take."""
        served = {(1, None), (None, None), *({(1, 32), (1, 64), (1, 128)} if self.type == "int" else {(128, 128)})}
        fitted = filter(None, (self.fitted(arch, layer) for layer in LINEAR_LAYERS))
        return sorted({f"{each.rows} × {each.columns}" for each in fitted if (each.rows, each.columns) not in served})


def block_sizes(config: dict[str, Any]) -> dict[Any, Any]:
    """The config's own entry for the weights' first rounding. Axis -1 has a block's columns, and -2 its rows."""
    rule = config["quant_cfg"].get("*weight_quantizer", {})
    return (rule[0] if isinstance(rule, list) else rule).get("block_sizes") or {}


def block_height(arch: Architecture, rows: int) -> int:
    """Megatron's blocks of `rows` run across the matrices that it fuses. These stay within one of each."""
    return math.gcd(rows, arch.kv_channels, arch.ffn_hidden_size, arch.hidden_size)


# SmoothQuant's and AWQ's configs differ from these only in how they calibrate.
_SCHEMES = {
    INT8_PER_TOKEN: Scheme("int", 8, inputs="token"),
    "INT8_DEFAULT_CFG": Scheme("int", 8, inputs="tensor"),
    "INT4_BLOCKWISE_WEIGHT_ONLY_CFG": Scheme("int", 4, columns=128),
    "FP8_DEFAULT_CFG": Scheme("float", 8, rows=None, inputs="tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN_CFG": Scheme("float", 8, inputs="token"),
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": Scheme("float", 8, rows=128, columns=128),
}


def modelopt_config(name: str) -> dict[str, Any]:
    """One of ModelOpt's, or the W8A8 that servers expect, for which it has none."""
    mtq = import_megatron("modelopt.torch.quantization")
    if name != INT8_PER_TOKEN:
        return getattr(mtq, name)
    by_token = {"num_bits": 8, "type": "dynamic", "block_sizes": {-1: None}}
    return mtq.INT8_DEFAULT_CFG | {"quant_cfg": mtq.INT8_DEFAULT_CFG["quant_cfg"] | {"*input_quantizer": by_token}}


def scheme_of(config: dict[str, Any], arch: Architecture) -> Scheme | None:
    """`None` for FP4 and MX numbers, weights that are rounded twice, a quantized cache, or only some of the layers."""
    wanted = _quantizers(config, arch)
    return next((each for name, each in _SCHEMES.items() if _quantizers(modelopt_config(name), arch) == wanted), None)


def rounds_inputs(config: dict[str, Any], arch: Architecture) -> bool:
    return any(rounding for name, rounding in _quantizers(config, arch).items() if ".weight_" not in name)


def _quantizers(config: dict[str, Any], arch: Architecture) -> dict[str, Any]:
    """How each quantizer of the model rounds. As in ModelOpt, the last pattern that matches its name decides."""
    names = [f"{layer}.{side}_quantizer" for layer in LINEAR_LAYERS for side in ("weight", "input", "output")]
    names += [f"self_attention.core_attention.{side}_bmm_quantizer" for side in "qkv"]
    patterns = config.get("quant_cfg", {})
    rules = [*reversed(patterns.items()), ("*", patterns.get("default", {}))]
    names = [f"decoder.layers.{index}.{name}" for index in range(arch.num_layers) for name in names]
    return {name: _rounding(next(rule for pattern, rule in rules if fnmatchcase(name, pattern))) for name in names}


def _rounding(rule: dict[str, Any] | list[dict[str, Any]]) -> Any:
    if isinstance(rule, list):
        return [_rounding(each) for each in rule]
    if not rule.get("enable", True):
        return None
    sizes = {axis: size for axis, size in (rule.get("block_sizes") or {}).items() if size != "static"}
    switches = [bool(rule.get(name)) for name in ("unsigned", "narrow_range", "rotate", "bias")]
    return rule.get("num_bits", 8), rule.get("axis"), rule.get("type", "static"), sizes, switches


def row_factors(arch: Architecture, layer: str, factors: torch.Tensor) -> torch.Tensor | None:
    """For the rows of `SOURCES[layer]`, or `None` if no factors there have the effect of these.

    SmoothQuant and AWQ multiply each input channel of a linear layer by a factor, which servers have no place for. So
    each factor moves into the row of the earlier weight that makes the channel.
    """
    if layer == PROJ:  # the heads of a group read the same values
        heads = factors.view(arch.num_query_groups, -1, arch.kv_channels)
        queries_and_keys = torch.ones(arch.num_query_groups, heads.size(1) + 1, arch.kv_channels)
        return torch.cat([queries_and_keys, heads[:, :1]], 1).flatten() if (heads == heads[:, :1]).all() else None
    if layer == FC2 and arch.gated_linear_unit:
        return torch.cat([torch.ones_like(factors), factors])
    if layer == FC2:
        return factors ** (1 / _DEGREES[arch.activation]) if arch.activation in _DEGREES else None
    return factors
