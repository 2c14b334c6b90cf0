"""CUDA's rules for tensors, as two of torch's modes. Other threads than the one that enters them see only a CPU."""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulation import nccl
from tests.simulation.card import DeviceFault, gpu, is_pinned, on_gpu, pin, tensors_in

aten = torch.ops.aten
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill", "masked_fill_", "index_fill_", "where", "_foreach_mul_", *_INDEXING}
_TAKE_ANY_DEVICE = ("_foreach_copy", "set_", "is_same_size")
# Their results are numbers on the host, or have a shape that depends on the values.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
_WAITING |= {"unique_dim", "_linalg_check_errors"}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
_ANSWERS = {
    Tensor.device.__get__: lambda: torch.device("cuda", gpu.index),
    Tensor.is_cuda.__get__: lambda: True,
    Tensor.is_cpu.__get__: lambda: False,
    Tensor.get_device: lambda: gpu.index,
}
generator = torch.Generator()  # the GPU's own
_call_is_on_gpu = [None]  # for the call from Python that is in progress


def _names_gpu(device):
    if type(device) is not int and not str(device).startswith("cuda"):
        return False
    gpu.check_use(device if type(device) is int else torch.device(device).index)
    return True


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = _names_gpu(device)

    @property
    def device(self):
        return torch.device("cuda" if self.on_gpu else "cpu")


class _Calls(TorchFunctionMode):
    """Sees the calls from Python. It answers for the device, moves tensors, and decides where new ones lie."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "get_device"):
            return _ANSWERS[function]() if function in _ANSWERS and on_gpu(args[0]) else function(*args)
        if function is torch.device or name == "_parse_to":  # a build without CUDA takes no bare index
            args = [f"cuda:{args[0]}", *args[1:]] if args and type(args[0]) is int else args
            kwargs |= {"device": f"cuda:{kwargs['device']}"} if type(kwargs.get("device")) is int else {}
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as") and isinstance(args[0], Tensor):
            return _moved(name, *args, **kwargs)
        there = any(map(on_gpu, tensors_in([*args, *kwargs.values()])))
        if name == "pin_memory" and not there:
            return args[0] if is_pinned(args[0]) else pin(args[0].clone())
        if name == "is_pinned":
            return is_pinned(args[0])
        if there and name == "type" and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        if there:
            _check_call(function, name, args, kwargs)

        pinned = kwargs.pop("pin_memory", False)
        if is_named := kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return _moved("to", args[0], kwargs["device"], kwargs.get("dtype") or args[0].dtype)
            there, kwargs["device"] = _names_gpu(kwargs["device"]), "cpu"
        if kwargs.get("generator") is not None and getattr(kwargs["generator"], "on_gpu", False) != there:
            raise DeviceFault(f"{name}: the generator is on another device.")
        if name in ("tensor", "new_tensor", "as_tensor") and there and (is_named or name == "new_tensor"):
            return _moved("cuda", _called(function, args, kwargs, there=False), same_gradient=True)
        result = _called(function, args, kwargs, there, is_named)
        return pin(result) if pinned else result


def _called(function, args, kwargs, there, is_named=True):
    _call_is_on_gpu.append((there, is_named))
    try:
        return function(*args, **kwargs)
    finally:
        _call_is_on_gpu.pop()


def _check_call(function, name, args, kwargs):
    """For a call with a tensor on the GPU."""
    if name in ("numpy", "__array__", "pin_memory") and not kwargs.get("force"):
        raise DeviceFault(f"{name} needs a tensor on the host.")
    if name in ("tolist", "numpy"):
        gpu.copied(args[0], to_gpu=False, non_blocking=False)
    elif function == Tensor.grad.__set__ and args[1] is not None and on_gpu(args[0]) != on_gpu(args[1]):
        raise DeviceFault("A gradient is on another device than its tensor.")


class _Move(torch.autograd.Function):
    """So that a gradient returns to the device that its tensor came from."""

    @staticmethod
    def forward(ctx, tensor, there, dtype, non_blocking):
        ctx.back = not there, tensor.dtype, False
        with torch._C.DisableTorchFunction():
            result = _called(Tensor.to, (tensor, dtype), {"copy": True}, there)
        if non_blocking and not there:
            pin(result)  # as torch does
        gpu.copied(tensor if there else result, to_gpu=there, non_blocking=non_blocking)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, *ctx.back), None, None, None


def _moved(name, tensor, *args, device=None, dtype=None, non_blocking=False, same_gradient=False, **options):
    here, args = on_gpu(tensor), list(args)
    if args and isinstance(args[0], Tensor):
        device, args[0] = "cuda" if on_gpu(args[0]) else "meta" if args[0].is_meta else "cpu", args[0].dtype
    elif args and not isinstance(args[0], torch.dtype):
        device = args.pop(0)
    dtype = (args.pop(0) if args and not isinstance(args[0], bool) else dtype) or tensor.dtype
    if str(device) == "meta" or tensor.is_meta:
        return _called(Tensor.to, (tensor, device, dtype), {}, there=False)
    there = (name == "cuda" or (name != "cpu" and here)) if device is None else _names_gpu(device)
    if there == here:
        return _called(Tensor.to, (tensor, dtype), options, there)
    if same_gradient:
        return _Move.apply(tensor.detach(), there, dtype, False).requires_grad_(tensor.requires_grad)
    return _Move.apply(tensor, there, dtype, non_blocking or any(args[:1]))


class _Operators(TorchDispatchMode):
    """Sees every operator, those of the backward pass and of collectives too."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator._opname
        with torch._C.DisableTorchFunction():
            given = list(tensors_in([*args, *kwargs.values()]))
            on_host = [tensor for tensor in given if not on_gpu(tensor)]
            if operator.namespace == "c10d":
                nccl.check(name, args, given, on_host)
                return operator(*args, **kwargs)
            if there := len(on_host) < len(given):
                _check_operator(operator, name, args, kwargs, on_host)
            if name == "copy_" and len(on_host) == 1 and (args[1].ndim or on_gpu(args[1])):
                result = operator(*args)
                gpu.copied(on_host[0], to_gpu=on_gpu(args[0]), non_blocking=any(args[2:]))
                return result
            call = _call_is_on_gpu[-1]
            if name == "lift_fresh":  # a list that indexes, or a number that is assigned, stays on the host
                there = False
            elif call and (call[1] or not given):
                there = call[0]
            elif not given:  # in a backward pass, torch's C++ makes tensors with no Python around
                there = torch._C._current_autograd_node() is not None
            if not there:
                return operator(*args, **kwargs)
            result = _on_the_gpu(operator, name, args, kwargs)
            for tensor in tensors_in([result]):
                if not any(tensor is each for each in on_host):
                    gpu.hold(tensor)
            return result


def _check_operator(operator, name, args, kwargs, on_host):
    gpu.check_use()
    if name in _WAITING or (operator is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        gpu.wait(name)
    if name in _INDEXING and on_gpu(args[0]) and not _fills_by_mask(*args):
        for index in tensors_in([*args[1], *args[2:3]]):
            if not on_gpu(index):
                gpu.copied(index, to_gpu=True, non_blocking=False)
        if any(index.dtype == torch.bool and on_gpu(index) for index in tensors_in(args[1])):
            gpu.wait("indexing by a mask")
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in args[1])]
    if torch.Tag.pointwise in operator.tags or name in _TAKE_HOST_SCALARS:
        target = kwargs.get("out", args[0] if name.endswith("_") or name in _INDEXING else None)
        on_host = [tensor for tensor in on_host if tensor.ndim or tensor is target]
    if on_host and name != "copy_" and not name.startswith(_TAKE_ANY_DEVICE):
        raise DeviceFault(f"{operator} got tensors on the GPU, and one of shape {list(on_host[0].shape)} on the host.")


def _fills_by_mask(tensor, indices, value=None, accumulates=False, *_):
    """torch makes a `masked_fill` of `tensor[mask] = number`, and of its backward pass."""
    first, *others = tensors_in(indices)
    if value is None or value.numel() != 1 or accumulates or others:
        return False
    is_number = not on_gpu(value) or torch._C._current_autograd_node() is not None
    return is_number and first.dtype == torch.bool and on_gpu(first)


def _on_the_gpu(operator, name, args, kwargs):
    if name in _PRODUCTS and args[1].dtype in (torch.bfloat16, torch.half, torch.float32):
        return _product(name, *args, **kwargs)
    if name == "histc":  # only CUDA counts integers
        return operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return operator(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _product(name, *args, out=None, **scales):
    """In fp32, as cuBLAS adds up. Only CUDA takes the result's type as a last argument."""
    *factors, dtype = args if isinstance(args[-1], torch.dtype) else (*args, args[0].dtype)
    if any(factor.dtype != factors[-1].dtype for factor in (factors[-2:] if len(factors) < len(args) else factors)):
        raise DeviceFault(f"{name} got factors of different types.")
    result = getattr(torch, name.rstrip("_"))(*(factor.float() for factor in factors), **scales)
    out = args[0] if name.endswith("_") else out
    if out is None:
        return result.to(dtype)
    return (out if out.numel() else out.resize_(result.shape)).copy_(result)


@contextlib.contextmanager
def cuda_rules():
    run_backward = torch.autograd._engine_run_backward

    def backward(*args, **kwargs):  # `backward` is itself a call from Python, within which that mode is off
        _call_is_on_gpu.append(None)
        try:
            with _Calls():
                return run_backward(*args, **kwargs)
        finally:
            _call_is_on_gpu.pop()

    with (
        mock.patch.object(torch.autograd, "_engine_run_backward", backward),
        mock.patch.object(torch, "Generator", _Generator),
        _Calls(),
        _Operators(),
    ):
        yield
