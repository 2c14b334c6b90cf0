"""CUDA graphs. A capture changes no memory, and a replay runs no Python: it repeats operators on the same addresses."""

import weakref
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.simulation.card import DeviceFault, gpu, on_gpu, storage_of, tensors_in


class _Memory:
    """A storage, which the graph doesn't keep alive. One that it has made itself is made again in each replay."""

    def __init__(self, storage, is_own):
        self.storage, self.is_own = weakref.ref(storage), is_own


class _Address:
    def __init__(self, memory, tensor):
        self.memory, self.dtype = memory, tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self, made, operator):
        if (storage := made.get(self.memory) if self.memory.is_own else self.memory.storage()) is None:
            raise DeviceFault(f"A graph's {operator} uses memory that has been freed since its capture.")
        return _view(storage, self.dtype, *self.layout)


class _Launch(NamedTuple):
    operator: object
    arguments: tuple
    outputs: list


def _view(storage, dtype, *layout):
    with torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=dtype).set_(storage, *layout)


def _copy(tensor):
    with torch._C._DisableTorchDispatch():
        return tensor.clone()


def _bytes(storage):
    return _view(storage, torch.uint8)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._launches, self._memories, self._before = [], weakref.WeakKeyDictionary(), {}

    def pool(self):
        return (0, 1)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        gpu.note("graph", "capture")
        gpu.capture = self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        gpu.capture = None
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            while self._before:
                storage, values = self._before.popitem()
                _bytes(storage).copy_(values)
            for storage in (storage for storage, memory in self._memories.items() if memory.is_own):
                _bytes(storage).fill_(255)  # NaN

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.is_view:
            return operator(*args, **kwargs or {})
        return self.record(operator, args, kwargs or {}, operator._schema.is_mutable or operator.namespace == "c10d")

    def record(self, operator, args, kwargs, writes):
        """An operator of torch's, or a kernel of Transformer Engine's."""
        with torch._C.DisableTorchFunction():
            given = list(filter(on_gpu, tensors_in([*args, *kwargs.values()])))
            # A number on the host is built into the launch, as Python's numbers are.
            arguments = tree_map_only(Tensor, lambda x: self._address(x) if on_gpu(x) else _copy(x), (args, kwargs))
            for storage in map(storage_of, given if writes else ()):
                if not self._memories[storage].is_own and storage not in self._before:
                    self._before[storage] = _copy(_bytes(storage))
            result = operator(*args, **kwargs)
            outputs = [self._address(each, is_own=True) for each in tensors_in([result]) if on_gpu(each)]
        if given or outputs:
            self._launches.append(_Launch(operator, arguments, outputs))
        return result

    def _address(self, tensor, is_own=False):
        return _Address(self._memories.setdefault(storage := storage_of(tensor), _Memory(storage, is_own)), tensor)

    def replay(self):
        gpu.note("graph", "replay")
        made = {}
        with gpu.fused(), torch._C.DisableTorchFunction():
            for operator, arguments, outputs in self._launches:
                args, kwargs = tree_map_only(
                    _Address, partial(_Address.tensor, made=made, operator=operator), arguments
                )
                result = operator(*args, **kwargs)
                for work in (
                    each for each in torch.utils._pytree.tree_leaves(result) if isinstance(each, torch.ScriptObject)
                ):
                    torch.distributed.Work.unbox(work).wait()
                for address, tensor in zip(outputs, tensors_in([result]), strict=True):
                    made.setdefault(address.memory, storage_of(gpu.hold(tensor)))
            with torch._C._DisableTorchDispatch():
                for memory in (memory for memory in made if memory.is_own and memory.storage() is not None):
                    _bytes(memory.storage()).copy_(_bytes(made[memory]))
            made.clear()
