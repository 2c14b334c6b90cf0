"""The `context/` folder of a NeMo 2 checkpoint, read and written as data.

It describes one model twice: `model.yaml` as nested `_target_` objects, and `io.json` as Fiddle's graph of them.
The layout of that graph is Fiddle's own affair, so check it when NeMo's release moves.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from nemo_kd.architecture.dialects import nemo2
from nemo_kd.architecture.settings import Settings
from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.storage.stored import damaged
from nemo_kd.checkpoints.storage.text import read_json, write_json
from nemo_kd.checkpoints.writing import write_notes
from nemo_kd.data.tokenizer import copy_tokenizer
from nemo_kd.errors import UserError
from nemo_kd.files.text import read_yaml

TOKENIZER, ARTIFACTS = "nemo_tokenizer", "artifacts"
_MOST_VISITS = 10**6


def read_model_object(folder: Path) -> Settings:
    if (file := folder / "model.yaml").is_file():
        return Settings(read_yaml(file, of_a_model=True), file)
    graph = read_json(folder / "io.json")
    try:
        model = _from_graph(graph.get("root"), graph.get("objects"), itertools.count())["model"]
        target = model["config"]["_target_"]
    except (KeyError, TypeError, IndexError, RecursionError) as error:
        raise damaged(graph.where, repr(error)) from error
    if target not in nemo2.CLASS_DEFAULTS:
        raise UserError(f"{folder}/model.yaml is missing, and io.json leaves out the defaults of {target}. Restore it.")
    return Settings(model | {"config": nemo2.CLASS_DEFAULTS[target] | model["config"]}, graph.where)


def write_nemo_context(model: Model, folder: Path) -> None:
    """Fill `folder` with what NeMo's `load_context` opens as a plain model, with or without Transformer Engine."""
    folder = Path(folder)
    described = nemo2.write_model(model.architecture, str(model.dtype).removeprefix("torch."))
    folder.mkdir(parents=True, exist_ok=True)
    if model.tokenizer_dir:
        copy_tokenizer(model.tokenizer_dir, folder / TOKENIZER)
        described["tokenizer"] = {
            "_target_": "nemo.collections.common.tokenizers.huggingface.auto_tokenizer.AutoTokenizer",
            "pretrained_model_name": TOKENIZER,
        }
    if model.generation_config and not model.architecture.hybrid_override_pattern:  # SSMConfig has no such field
        (folder / ARTIFACTS).mkdir(exist_ok=True)
        write_json(folder / ARTIFACTS / "generation_config.json", model.generation_config)
        described["config"]["generation_config"] = {
            "_target_": "nemo.lightning.io.artifact.hf_auto.from_pretrained",
            "auto_cls": {"_target_": "transformers.generation.configuration_utils.GenerationConfig", "_call_": False},
            "pretrained_model_name_or_path": f"./{ARTIFACTS}",
        }
    (folder / "model.yaml").write_text(yaml.safe_dump(described), encoding="utf-8")
    graph = _Graph()
    root = graph.add({"_target_": "nemo.lightning.io.pl.TrainerContext", "model": described, "trainer": None}, "<root>")
    refcounts = dict.fromkeys(graph.objects, 1)
    write_json(folder / "io.json", {"root": root, "objects": graph.objects, "refcounts": refcounts, "version": "0.0.1"})
    write_notes(model, folder)


def _from_graph(node: Any, objects: dict[str, Any], visits: Iterator[int]) -> Any:
    if next(visits) > _MOST_VISITS:  # references can multiply
        raise UserError(f"io.json expands to over {_MOST_VISITS:,} values, too many for a model. Restore model.yaml.")
    if not isinstance(node, dict):
        return node
    if node["type"] == "ref":
        return _from_graph(objects[node["key"]], objects, visits)
    if node["type"] == "leaf":
        return node["value"]
    if node["type"] == "pyref":
        return {"_target_": f"{node['module']}.{node['name']}", "_call_": False}
    if node["type"]["name"] in ("tuple", "list"):
        return [_from_graph(item, objects, visits) for _, item in node["items"]]
    items = {re.sub(r"^\w+\(\w+='?|'?\)$", "", key): _from_graph(item, objects, visits) for key, item in node["items"]}
    if node["type"]["name"] in ("Config", "Partial"):
        items["_target_"] = _from_graph(node["metadata"], objects, visits)["fn_or_cls"]["_target_"]
    return items


def _reference(path: str) -> dict[str, str]:
    module, _, name = path.rpartition(".")
    return {"type": "pyref", "module": module, "name": name}


class _Graph:
    """Fiddle's own serializer needs the classes themselves, and importing NeMo for them takes 20 seconds."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}

    def add(self, value: Any, path: str) -> Any:
        if isinstance(value, tuple | list):
            items = [[f"Index(index={n})", self.add(item, f"{path}[{n}]")] for n, item in enumerate(value)]
            return self._object(f"builtins.{type(value).__name__}", items, None, path)
        if not isinstance(value, dict):
            return {"type": "leaf", "value": value, "paths": [path]}
        if value.get("_call_") is False:
            return _reference(value["_target_"])
        names = [name for name in value if name != "_target_"]
        no_keys: object = {"type": _reference("builtins.tuple"), "items": [], "metadata": None}
        call = {
            "fn_or_cls": _reference(value["_target_"]),
            "argument_names": self._object("builtins.tuple", [[f"Index(index={n})", x] for n, x in enumerate(names)]),
            "argument_tags": self._object("builtins.dict", [], no_keys),
            "argument_history": self._object("builtins.dict", [], no_keys),
        }
        kind = "fiddle._src.config.BuildableTraverserMetadata"
        metadata = self._object(kind, [[f"Attr(name={name!r})", item] for name, item in call.items()], _reference(kind))
        items = [[f"Attr(name={name!r})", self.add(value[name], f"{path}.{name}")] for name in names]
        return self._object("fiddle._src.config.Config", items, metadata, path)

    def _object(self, kind: str, items: list[Any], metadata: Any = None, path: str | None = None) -> dict[str, str]:
        key = f"{kind.rpartition('.')[2].lower()}_{len(self.objects) + 1}"
        self.objects[key] = {"type": _reference(kind), "items": items, "metadata": metadata}
        if path:
            self.objects[key]["paths"] = [path]
        return {"type": "ref", "key": key}
