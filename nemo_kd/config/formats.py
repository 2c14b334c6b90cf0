"""The checkpoint formats. Their code is named and not imported, so that `--help` needn't wait for torch."""

from typing import NamedTuple


class Format(NamedTuple):
    """Modules are those of `nemo_kd.checkpoints.formats`."""

    title: str
    reader: str  # a module with `locate(path)`, `read(located, cache_dir) -> Found`, `FILES`, `LOOKS_LIKE`
    writer: str | None = None  # `module:function`, which takes a `Model` and a folder


# In the order in which they are tried on a path.
FORMATS = {
    "nemo": Format("NeMo 2", "nemo2", "nemo2:write_nemo"),
    "nemo1": Format("NeMo 1", "nemo1"),
    "megatron": Format("Megatron-LM", "megatron", "megatron:write_megatron"),
    "hf": Format("Hugging Face", "hf", "hf:write_hf"),
}
WRITABLE = [name for name, entry in FORMATS.items() if entry.writer]
