"""Imports Transformer Engine's own Python, with `kernels.py` as its C++ extension."""

import functools
import inspect
import itertools
import os
import sys
import types
from unittest import mock

import torch

from tests.simulation import ENGINE, kernels
from tests.simulation.card import DeviceFault, gpu, on_gpu, tensors_in

_VERSIONS = {"get_cudnn_version": 91400, "get_cublasLt_version": 130000, "get_num_cublas_streams": 4}
_NEED_COMPILERS = ("triton", "triton.pad", "triton.permutation", "triton.cross_entropy", "onnx_extensions")
_NUMBERS = {"NVTE_No_Backend": -1, "NVTE_F16_max512_seqlen": 0, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
_other_numbers = itertools.count(100)


class _Member(int):
    name: str


class _Enum(type):
    """Has each member that is asked for."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        member = _Member(_NUMBERS.get(name, next(_other_numbers)))
        member.name = name
        setattr(cls, name, member)
        return member


def _on_the_gpu(kernel):
    """Only its results take memory."""

    def run(*args, **kwargs):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
            results = kernel(*args, **kwargs)
        for tensor in tensors_in([results]):
            if tensor.numel() or tensor.ndim > 1:  # the engine passes an empty vector on the host for "none"
                gpu.hold(tensor)
        return results

    @functools.wraps(kernel)
    def launch(*args, **kwargs):
        if any(tensor.numel() and not on_gpu(tensor) for tensor in tensors_in(args)):
            raise DeviceFault(f"Transformer Engine's {kernel.__name__} got a tensor on the host.")
        gpu.ledger["kernel", kernel.__name__, "the engine"] += 1
        return gpu.capture.record(run, args, kwargs, writes=True) if gpu.capture else run(*args, **kwargs)

    return launch


class _Extension(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*args, **kwargs):
            raise DeviceFault(f"Transformer Engine's {name} is not simulated.")

        setattr(self, name, _Enum(name, (), {}) if name[0].isupper() else absent)
        return getattr(self, name)

    def get_fused_attn_backend(self, *arguments):
        name = "NVTE_F16_arbitrary_seqlen" if kernels.has_fused_attention(*arguments) else "NVTE_No_Backend"
        return getattr(self.NVTE_Fused_Attn_Backend, name)


def install():
    extension = sys.modules["transformer_engine_torch"] = _Extension("transformer_engine_torch")
    offered = {name: _on_the_gpu(each) for name, each in inspect.getmembers(kernels, inspect.isfunction)}
    offered |= {name: functools.partial(int, number) for name, number in _VERSIONS.items()}
    vars(extension).update(offered, __all__=[name for name in offered if name[0] != "_"])
    sys.modules.update({f"transformer_engine.pytorch.{name}": mock.MagicMock() for name in _NEED_COMPILERS})
    sys.path.append(str(ENGINE))
    # Its top level would load the libraries at once.
    sys.modules.update({"transformer_engine.pytorch": None, "transformer_engine.jax": None})
    with mock.patch.dict(os.environ, NVTE_PROJECT_BUILDING="1"):
        import transformer_engine
    del sys.modules["transformer_engine.pytorch"]
    transformer_engine.common.load_framework_extension = lambda _: None
    import transformer_engine.pytorch
