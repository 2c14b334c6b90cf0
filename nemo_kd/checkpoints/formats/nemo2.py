"""NeMo 2 checkpoints: `weights/` is a distributed checkpoint, and `context/` is read and written as data.

The context describes one model twice: `model.yaml` as nested `_target_` objects, and `io.json` as Fiddle's graph of
them. The layout of that graph is private to Fiddle, so check it when NeMo's release moves.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from nemo_kd.architecture.dialects import nemo2
from nemo_kd.architecture.settings import DEFAULTS, Settings
from nemo_kd.checkpoints.assemble import Found
from nemo_kd.checkpoints.distributed import FILES as DISTRIBUTED_FILES
from nemo_kd.checkpoints.distributed import has_local_spec_keys, read_distributed, write_distributed
from nemo_kd.checkpoints.formats.hf import NotNativeError
from nemo_kd.checkpoints.formats.nemo1 import apply_model_config
from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.quantizers import QUANTIZER_STATE, modelopt_state, weights_of
from nemo_kd.checkpoints.storage.chunked import check_pickles, check_tensors
from nemo_kd.checkpoints.storage.stored import CheckpointFiles, damaged, read_json, write_json
from nemo_kd.checkpoints.storage.torch_file import read_torch_file
from nemo_kd.checkpoints.writing import read_notes, write_notes
from nemo_kd.data.tokenizer import FILES as TOKENIZER_FILES
from nemo_kd.data.tokenizer import copy_tokenizer
from nemo_kd.errors import UserError
from nemo_kd.files.atomic import clear_leftovers
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import digest
from nemo_kd.files.text import read_yaml

TOKENIZER, ARTIFACTS = "nemo_tokenizer", "artifacts"
_MOST_VISITS = 10**6
FILES = (
    *(f"context/{name}" for name in ("io.json", "model.yaml", "nemo_kd.json", f"{ARTIFACTS}/generation_config.json")),
    *(f"context/{TOKENIZER}/{name}" for name in TOKENIZER_FILES),
    *(f"weights/{name}" for name in (*DISTRIBUTED_FILES, "model_config.yaml")),
    *("model_config.yaml", "progress.json", "checksums.json"),
)
LOOKS_LIKE = "context/ and weights/"
_CACHE_VERSION = 3


def locate(path: Path) -> Path | None:
    has_context = (path / "context/io.json").is_file() or (path / "context/model.yaml").is_file()
    return path if has_context or (path / "weights/metadata.json").is_file() else None


def read(folder: Path, cache_dir: Path) -> Found:
    context, files = folder / "context", CheckpointFiles.of(folder / "weights")
    if (context / "config.json").is_file():
        raise NotNativeError(f"{folder} holds a student that transformers ran. It converts only with --to hf.")
    tensors, skipped = read_distributed(files)
    if "common.pt" in files:
        read_torch_file(files["common.pt"])
    found = Found(format="nemo", path=folder, tensors=tensors, files=[*files.values()], skipped=skipped)
    if context.is_dir():
        described = _read_model_object(context)
        found.settings = DEFAULTS | nemo2.read_config(described.section("config"))
        named = described.section("tokenizer")
        if name := named.get("pretrained_model_name", named.get("model_path")):
            beside = context / Path(str(name)).name
            found.tokenizer = beside if beside.exists() else str(name)
        if (generation := context / ARTIFACTS / "generation_config.json").is_file():
            found.generation_config = dict(read_json(generation).values)
        read_notes(found, context)
    apply_model_config(found, folder, folder / "weights")
    return found


def write_nemo(model: Model, folder: Path) -> None:
    if model.kind == "bert":
        raise UserError("Megatron's BERT converts only between Megatron layouts. Use --to megatron.")
    _fill(model, folder, for_any_spec=True)


def sharded_weights(model: Model, cache_dir: Path) -> Path:
    """A NeMo 2 checkpoint of the model that is safe to give to Megatron: the source, or a copy made once."""
    cache = Path(cache_dir) / "weights"
    clear_leftovers(cache)
    if is_quantized(model):
        folder = _with_its_quantizers(model, cache)
    elif model.format == "nemo" and model.path and _loads_as_it_is(model, model.path / "weights"):
        folder = model.path
    else:
        key = digest(_CACHE_VERSION, model.identity.fingerprint, asdict(model.architecture), model.dtype)
        return cached_folder(cache / key, partial(_fill, model, for_any_spec=False))
    # An empty entry, which says that these files have passed.
    cached_folder(cache / digest("checked", model.identity.fingerprint), lambda _: check_tensors(weights_of(model)))
    return folder


def is_quantized(model: Model) -> bool:
    """Quantizers that find their ranges anew on each pass leave no tensors, only a mode."""
    return model.path is not None and (QUANTIZER_STATE in model.skipped or bool(modelopt_state(weights_of(model))))


def _with_its_quantizers(model: Model, cache: Path) -> Path:
    """A copy would lose them, so the source is read in place. NeMo wants it in a folder named `weights`."""
    weights = weights_of(model)
    if not (weights / ".metadata").is_file() or not modelopt_state(weights):
        raise UserError(
            f"{model.path} is quantized, and quantizers are restored only from NeMo 2 and torch_dist checkpoints, such "
            "as a run's out_dir. To use its weights alone, pass it through `nemo-kd convert`."
        )
    check_pickles(weights)
    if model.format == "nemo":
        return weights.parent
    link = cache / digest("link", weights)
    return cached_folder(link, lambda folder: (folder / "weights").symlink_to(weights))


def _loads_as_it_is(model: Model, weights: Path) -> bool:
    try:
        check_pickles(weights)
    except UserError:  # our own reader runs nothing, and its copy has no such pickle
        return False
    return has_local_spec_keys(model, CheckpointFiles.of(weights))


def _fill(model: Model, folder: Path, *, for_any_spec: bool) -> None:
    write_nemo_context(model, folder / "context")
    write_distributed(model, folder / "weights", for_any_spec=for_any_spec)


def _read_model_object(folder: Path) -> Settings:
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
