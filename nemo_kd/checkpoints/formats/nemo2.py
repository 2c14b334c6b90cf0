"""NeMo 2 checkpoints: `context/` describes the model, and `weights/` is a distributed checkpoint."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from nemo_kd.architecture.dialects import nemo2
from nemo_kd.architecture.resolve import DEFAULTS
from nemo_kd.checkpoints.assemble import Found
from nemo_kd.checkpoints.distributed import FILES as DISTRIBUTED_FILES
from nemo_kd.checkpoints.distributed import has_local_spec_keys, read_distributed, write_distributed
from nemo_kd.checkpoints.formats.model_config import apply_model_config
from nemo_kd.checkpoints.formats.nemo_context import ARTIFACTS, TOKENIZER, read_model_object, write_nemo_context
from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.quantizers import QUANTIZER_STATE, modelopt_state, weights_of
from nemo_kd.checkpoints.storage.chunked import check_pickles, check_tensors
from nemo_kd.checkpoints.storage.stored import Files
from nemo_kd.checkpoints.storage.text import read_json
from nemo_kd.checkpoints.storage.torch_file import read_torch_file
from nemo_kd.checkpoints.writing import read_notes
from nemo_kd.data import tokenizer
from nemo_kd.errors import UserError
from nemo_kd.files.atomic import clear_leftovers
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import digest

FILES = (
    *(f"context/{name}" for name in ("io.json", "model.yaml", "nemo_kd.json", f"{ARTIFACTS}/generation_config.json")),
    *(f"context/{TOKENIZER}/{name}" for name in tokenizer.FILES),
    *(f"weights/{name}" for name in (*DISTRIBUTED_FILES, "model_config.yaml")),
    *("model_config.yaml", "progress.json", "checksums.json"),
)
LOOKS_LIKE = "context/ and weights/"
_CACHE_VERSION = 3


def locate(path: Path) -> Path | None:
    has_context = (path / "context/io.json").is_file() or (path / "context/model.yaml").is_file()
    return path if has_context or (path / "weights/metadata.json").is_file() else None


def read(folder: Path, cache_dir: Path) -> Found:
    context, files = folder / "context", Files.of(folder / "weights")
    tensors, skipped = read_distributed(files)
    if "common.pt" in files:
        read_torch_file(files["common.pt"])
    found = Found(format="nemo", path=folder, tensors=tensors, files=[*files.values()], skipped=skipped)
    if context.is_dir():
        described = read_model_object(context)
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


def copy_by_stamp(model: Model, stamp: str, cache_dir: Path) -> Path:
    """Where the first release kept its copy of a model that had this shape and this `Identity.stamp`."""
    return cache_dir / "weights" / digest(1, stamp, model.architecture, model.dtype)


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
    return has_local_spec_keys(model, Files.of(weights))


def _fill(model: Model, folder: Path, *, for_any_spec: bool) -> None:
    write_nemo_context(model, folder / "context")
    write_distributed(model, folder / "weights", for_any_spec=for_any_spec)
