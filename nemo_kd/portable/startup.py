"""Patches as a process starts: around the imports of Megatron-Core and `datasets`, and before a rank's work."""

import functools
import importlib
import multiprocessing
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.managers import SyncManager
from typing import Any, BinaryIO
from unittest import mock

from nemo_kd.portable.versions import FOR_DATASETS, check_versions

_GPU_PACKAGES = (
    *("transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda"),
    *("flash_attn", "mamba_ssm", "causal_conv1d"),
)


def hide_gpus() -> None:
    """Megatron takes these packages' kernels wherever it can import them, for Adam and gradient norms too."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.modules.update(dict.fromkeys(_GPU_PACKAGES))  # type: ignore[arg-type]


@functools.cache
def import_megatron(module: str = "megatron.core") -> Any:
    """A module that imports Megatron-Core, without the CUDA allocator that it would compile for its inference engine.

    With the CUDA toolkit and no GPU, compiling raises. It also takes a lock that a killed job never gives back.
    """
    from torch.utils import cpp_extension

    with mock.patch.object(cpp_extension, "load_inline", side_effect=RuntimeError):
        import megatron.core.inference.unified_memory  # noqa: F401
    return importlib.import_module(module)


@functools.cache
def import_datasets() -> Any:
    """Release 4 brought the column type `List`. Unless they are taught it, earlier ones can't open what it saves."""
    check_versions(FOR_DATASETS)
    import datasets

    def read_type(stored: Any) -> Any:
        if not isinstance(stored, dict) or stored.get("_type") != "List":
            return read_known_type(stored)
        item = read_type(stored["feature"])
        return [item] if isinstance(item, dict) else datasets.Sequence(item, stored.get("length", -1))

    if not hasattr(datasets, "List"):
        read_known_type = datasets.features.features.generate_from_dict
        datasets.features.features.generate_from_dict = read_type
    return datasets


def seal_objects(seal: Callable[[bytes], bytes], unseal: Callable[[bytes], bytes]) -> None:
    """torch's collectives of Python objects unpickle whatever arrives, over connections that nothing authenticates.

    `unseal` raises for anything that `seal` didn't give, on this rank or another.
    """
    from torch.distributed import distributed_c10d

    class Sealed:
        def __init__(self, file: BinaryIO) -> None:
            self._file = file

        def dump(self, value: Any) -> None:
            self._file.write(seal(pickle.dumps(value)))

        def load(self) -> Any:
            return pickle.loads(unseal(self._file.read()))

    vars(distributed_c10d).update(_pickler=Sealed, _unpickler=Sealed)


def start_writer_queue() -> None:
    """Fork the process through which Megatron's checkpoint writers report, before the rank has threads or uses CUDA.

    Left to Megatron, it starts at the first save, imports torch anew, and outlives a killed rank.
    """
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    manager = SyncManager(ctx=multiprocessing.get_context("fork"))
    manager.start(_live_as_long_as, (os.getpid(),))
    filesystem_async._results_queue = manager.Queue()


def _live_as_long_as(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
