"""What the writers share: a stream of tensors with a progress bar, and the notes that keep a round trip exact."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from nemo_kd.architecture.settings import given
from nemo_kd.checkpoints.assemble import Found
from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.storage.stored import read_json, write_json
from nemo_kd.files.read_ahead import read_ahead

_NOTES, _NOTES_VERSION = "nemo_kd.json", 1


def stream(model: Model, names: Iterable[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in turn, in the type that it is stored in. The next is read while the caller writes this one."""
    shapes = model.shapes
    sizes = [(name, math.prod(shapes[name]) * model.dtype_of(name).itemsize) for name in names or shapes]
    total = sum(size for _, size in sizes)
    tensors = read_ahead((model.tensor_to_write(name, shapes[name]) for name, _ in sizes), 1)
    with tqdm(desc="Writing", total=total, unit="B", unit_scale=True, delay=1, mininterval=1) as bar:
        for name, size in sizes:
            yield name, next(tensors)
            bar.update(size)


def write_notes(model: Model, folder: Path) -> None:
    """Megatron and NeMo have no place for these, and ignore the file."""
    notes = {
        "version": _NOTES_VERSION,
        "vocab_size": model.architecture.vocab_size,
        "generation_config": model.generation_config,
        "hf_settings": model.hf_settings,
    }
    write_json(folder / _NOTES, notes)


def read_notes(found: Found, folder: Path) -> None:
    if not (folder / _NOTES).is_file():
        return
    notes = read_json(folder / _NOTES)
    if notes.get("version") != _NOTES_VERSION:
        raise notes.error("version", f"This release reads version {_NOTES_VERSION}. Upgrade nemo-kd.")
    found.settings = given(vocab_size=notes.integer("vocab_size")) | found.settings
    found.generation_config = found.generation_config or dict(notes.section("generation_config").values)
    found.hf_settings = dict(notes.section("hf_settings").values)
