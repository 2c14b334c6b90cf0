"""Show a model's format, architecture, parameter count, and the layer names that pairs can use."""

import argparse
import json
import math
import re
from dataclasses import asdict
from typing import Any

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.families import nearest_family
from nemo_kd.commands.shell import command
from nemo_kd.config.formats import FORMATS
from nemo_kd.config.prune import AXES

_SIZES = (*AXES, "kv_channels", "vocab_size", "max_positions", "num_moe_experts", "moe_router_topk")
_KINDS = {"lm": "language model", "reward": "reward model", "bert": "BERT"}


def _facts(name: str, tokenizer: str | None) -> dict[str, Any]:
    from nemo_kd.backends import backend_of, open_any  # it imports torch, which --help can do without

    model = open_any(name, tokenizer)
    arch, family = model.architecture, model.hf_settings.get("model_type")
    if arch.is_native:
        nearest = nearest_family(arch, family)
        family = None if model.kind == "bert" or nearest.differences(arch) else nearest.model_type
    return {
        "version": 1,
        "path": str(model.path),
        "format": model.format,
        "kind": model.kind,
        "family": family,
        "backend": arch.backend,
        "dtype": str(model.dtype).removeprefix("torch."),
        "parameters": sum(math.prod(shape) for shape in model.shapes.values()),
        "layout": asdict(model.layout) if model.layout else None,
        "tokenizer": str(model.tokenizer_dir) if model.tokenizer_dir else None,
        "head": dict(model.head),
        "skipped": model.skipped,
        "architecture": {key: value for key, value in asdict(arch).items() if arch.is_native or key in _SIZES},
        "pair_layers": backend_of(arch).pair_layers(arch) if model.kind == "lm" else [],
    }


def _text(facts: dict[str, Any]) -> str:
    def listed(values: dict[str, Any] | None) -> str:
        return ", ".join(f"{key} {value}" for key, value in (values or {}).items())

    rows = {
        "Path": facts["path"],
        "Format": FORMATS[facts["format"]].title,
        "Layout": listed(facts["layout"]),
        "Kind": _KINDS[facts["kind"]],
        "Family": facts["family"] or "none in Hugging Face",
        "Backend": facts["backend"],
        "Parameters": f"{facts['parameters']:,} in {facts['dtype']}",
        "Tokenizer": facts["tokenizer"] or "none",
        "Head": ", ".join(facts["head"]),
        "Also holds": ", ".join(facts["skipped"]),
    }
    lines = [f"{label:<12}{value}" for label, value in rows.items() if value]
    lines += ["", "Architecture"]
    for key, value in facts["architecture"].items():
        unused = key.startswith(("moe", "mamba")) and value == getattr(Architecture, key)
        if value not in (None, ()) and not unused:
            lines.append(f"  {key:<38}{listed(value) if isinstance(value, dict) else value}")
    if facts["pair_layers"]:
        lines += ["", f"Layers for pairs (N is 0 to {facts['architecture']['num_layers'] - 1})"]
        lines += dict.fromkeys("  " + re.sub(r"layers\.\d+", "layers.N", name) for name in facts["pair_layers"])
    return "\n".join(lines)


@command
def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="nemo-kd describe", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id, a checkpoint, or a run's out_dir")
    parser.add_argument("--tokenizer", metavar="NAME", help="a tokenizer, for a checkpoint that has none")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(argv)
    facts = _facts(options.model, options.tokenizer)
    print(json.dumps(facts, indent=2) if options.json else _text(facts))
