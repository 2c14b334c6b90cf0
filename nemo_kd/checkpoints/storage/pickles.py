"""Reading pickles as data. No class or function that a file names is imported or called."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import IO, Any, ClassVar

import torch

from nemo_kd.checkpoints.storage.stored import Span, Stored
from nemo_kd.errors import UserError

_VALUES: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "torch.storage.UntypedStorage": torch.uint8,
    **{f"torch.{name}": dtype for name, dtype in torch.storage._storage_type_to_dtype_map().items()},
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}
# Harmless even to an ordinary unpickler, which is what Megatron and torch use on a checkpoint that passes.
_ALLOWED = re.compile(
    r"argparse\.Namespace|(builtins|__builtin__)\.(set|frozenset|slice|complex)"
    r"|numpy\.(ndarray|_?core\.multiarray\._reconstruct)"
    r"|pathlib\.(Pure)?(Posix)?Path|torch\.device|torch\.serialization\._get_layout"
    r"|torch\.distributed\.checkpoint\.metadata\.(Metadata|MetadataIndex|StorageMeta|TensorProperties"
    r"|(Bytes|Chunk|Tensor)StorageMetadata|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.planner\.(SavePlan|TensorWriteData|BytesIOWriteData|WriteItem|WriteItemType)"
    r"|torch\.distributed\.checkpoint\.filesystem\.(_StorageInfo|_StoragePrefix)"
    r"|megatron\.core\.dist_checkpointing\.strategies\.torch\.(MCoreMetadata|MCoreSavePlan)"
    r"|megatron\.core\.(enums\.ModelType|transformer\.enums\.AttnBackend)"
)


class Placeholder:
    """Stands where a pickle would have built an object, and keeps the data that it was given."""

    name: ClassVar[str]
    allowed: ClassVar[bool]
    state: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __call__(self, *args: object, **kwargs: object) -> "Placeholder":
        return self

    def _ignore(self, *args: object) -> None:
        pass

    __setitem__ = append = extend = add = _ignore  # for subclasses of dict, list and set


class _NumpyType(Placeholder):
    def __init__(self, code: object, *args: object) -> None:
        self.code = code


class DataUnpickler(pickle.Unpickler):
    """`storages` maps each key of a `torch.save` file to its bytes. `unknown` gathers what is off the allow-list."""

    def __init__(self, stream: IO[bytes], storages: Mapping[str, Span]) -> None:
        super().__init__(stream, encoding="utf-8")
        self.storages = storages
        self.storage_types: dict[str, torch.dtype] = {}
        self.unknown: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path in _VALUES:
            return _VALUES[path]
        if path in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            return lambda *args: self._tensor(*args)  # a new object each time: a pickle can set its attributes
        if path == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if path == "_codecs.encode":  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin1")
        if path == "numpy.dtype":
            return type("Placeholder", (_NumpyType,), {"name": path, "allowed": True})
        if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", path):  # some of Megatron's offsets are numpy's integers
            return lambda kind, raw: int.from_bytes(raw, "little", signed=True) if kind.code == "i8" else kind
        allowed = _ALLOWED.fullmatch(path) is not None
        if not allowed:
            self.unknown.append(path)
        return type("Placeholder", (Placeholder,), {"name": path, "allowed": allowed})

    def persistent_load(self, reference: Any) -> tuple[torch.dtype, str]:
        kind, dtype, key = reference[:3]
        if kind != "storage" or not isinstance(dtype, torch.dtype):
            raise pickle.UnpicklingError(f"unknown storage {reference!r:.80}")
        self.storage_types[key] = dtype
        return dtype, key

    def _tensor(self, storage: Any, offset: int, shape: Any, stride: Any, *rest: object) -> Stored | None:
        dtype, key = storage
        dtype = next((value for value in rest if isinstance(value, torch.dtype)), dtype)
        if not self.storages:  # a first pass, to learn where the storages are
            return None
        span, skipped = self.storages[key], offset * dtype.itemsize
        return Stored.at(span.part(skipped, span.size - skipped), dtype, shape, stride)


def unknown_in(value: object, seen: set[int] | None = None) -> Iterator[str]:
    """The names off the allow-list that unpickled data refers to."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Placeholder) or (isinstance(value, type) and issubclass(value, Placeholder)):
        if not value.allowed:
            yield value.name
        yield from unknown_in(value.state, seen)
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from unknown_in(item, seen)


def refuse_unknown(file: object, names: list[str]) -> None:
    if names:
        raise UserError(
            f"{file} refers to {', '.join(list(dict.fromkeys(names))[:5])}, which is not on the allow-list: loading it "
            "could run code. If you trust the file, save it again with only tensors and plain values."
        )
