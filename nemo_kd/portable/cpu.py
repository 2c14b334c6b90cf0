"""Lets NeMo and Megatron-Core, which ask for CUDA by name, run on a CPU.

Apart from `_run_eagerly`, a patch only changes a call that would raise without a GPU, or one that Megatron makes.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch

CPU = torch.device("cpu")


def install() -> None:
    _place_on_cpu()
    _skip_streams()
    _use_cpu_generator()
    _pass_type_checks()
    _gather_no_empty_timers()
    _gather_uneven_parts()
    _skip_exchanges_with_oneself()
    _run_eagerly()


def _replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        # torch.compile knows torch's functions by their identity, and refuses one that stands for two.
        setattr(owner, name, _copy_of(value) if value in (_nothing, _itself) else value)


def _copy_of(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _itself(value: object, *args: object, **kwargs: object) -> object:
    return value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    def place(value: object) -> object:
        return CPU if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Any:
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = place(kwargs["device"])
        return function(*map(place, args), **kwargs)

    return call


def _place_on_cpu() -> None:
    """Schedules, optimizers and loggers make tensors with `device="cuda"`, or pin them."""
    from megatron.core.transformer.moe import token_dispatcher
    from nemo.lightning.io import pl as checkpoint_io

    def to_host(value: Any, as_numpy: bool = False, **_: object) -> Any:
        return value.numpy() if as_numpy and torch.is_tensor(value) else value

    # torch lists the factories that `with torch.device(...)` governs when that is first used, and knows only its own.
    with torch.device("meta"):
        torch.empty(0)
    factories = ("tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like")
    _replace(torch, **{name: _redirected(getattr(torch, name)) for name in factories})
    _replace(torch.Tensor, to=_redirected(torch.Tensor.to), cuda=_itself, pin_memory=_itself)
    _replace(torch.nn.Module, cuda=_itself)
    _replace(torch.cuda, current_device=lambda: CPU, set_device=_nothing)
    _replace(checkpoint_io, _fix_tensors_device=_itself)  # asserts that CUDA is initialized
    _replace(token_dispatcher, maybe_move_tensor_to_cpu=to_host)  # converts split sizes only if they are on a GPU


class _Idle:
    """A stream or an event. A CPU runs in order, so there is never anything to wait for."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = _nothing
    record_event = _itself


def _skip_streams() -> None:
    _replace(
        torch.cuda,
        Stream=_Idle,
        Event=_Idle,
        current_stream=_Idle,
        stream=contextlib.nullcontext,
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
    )
    _replace(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)


def _use_cpu_generator() -> None:
    """Megatron forks CUDA's generator so that dropout differs between shards and repeats under recompute."""
    from megatron.core.tensor_parallel import random

    def get_state(*args: object, **kwargs: object) -> torch.Tensor:
        return torch.get_rng_state()

    def set_state(state: torch.Tensor, *args: object, **kwargs: object) -> None:
        torch.set_rng_state(state)

    _replace(torch.cuda, manual_seed=torch.default_generator.manual_seed, get_rng_state=get_state)
    _replace(random, _get_cuda_rng_state=get_state, _set_cuda_rng_state=set_state)
    # Each fork would warn that it moved the CPU's generator.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)


def _pass_type_checks() -> None:
    """Megatron's optimizers compare `tensor.type()` with "torch.cuda.FloatTensor" and the like."""
    real_type = torch.Tensor.type

    def type_for_caller(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(self, *args, **kwargs)
        if isinstance(result, str) and sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    _replace(torch.Tensor, type=type_for_caller)


def _gather_no_empty_timers() -> None:
    """NeMo's progress printer gathers timers on rank 0 alone. With none, NCCL does nothing, but gloo loses step."""
    from megatron.core.timers import Timers

    describe = Timers.get_all_timers_string
    _replace(Timers, get_all_timers_string=lambda self, *a, **k: describe(self, *a, **k) if self._timers else None)


def _gather_uneven_parts() -> None:
    """Experts that are split by both TP and EP get different numbers of tokens, which gloo refuses to gather."""
    gather = torch.distributed.all_gather

    def all_gather(tensor_list: list[Any], tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        if all(part.shape == tensor.shape for part in tensor_list):
            return gather(tensor_list, tensor, group, async_op)
        tensor_list[torch.distributed.get_rank(group)].copy_(tensor)
        for rank, part in enumerate(tensor_list):
            torch.distributed.broadcast(part, group=group, group_src=rank)

    _replace(torch.distributed, all_gather=all_gather)


def _skip_exchanges_with_oneself() -> None:
    """With no replica, a rank's shard is its whole buffer. gloo would copy all the weights and gradients twice."""
    from megatron.core.distributed import param_and_grad_buffer as buffers

    def unless_alone(exchange: Callable[..., Any]) -> Callable[..., Any]:
        def call(output: torch.Tensor, given: torch.Tensor, *, async_op: bool, **options: Any) -> Any:
            same = output.data_ptr() == given.data_ptr() and output.shape == given.shape
            return None if same and not async_op else exchange(output, given, async_op=async_op, **options)

        return call

    names = ("dist_all_gather_func", "dist_reduce_scatter_func")
    _replace(buffers, **{name: unless_alone(getattr(buffers, name)) for name in names})


def _run_eagerly() -> None:
    """Megatron compiles small functions, which on a CPU takes a C++ compiler and half a minute."""
    from megatron.core.fusions import fused_bias_swiglu

    torch.compiler.set_stance("force_eager")
    _replace(fused_bias_swiglu, swiglu_back=_swiglu_gradient)  # uncompiled, Megatron's takes eleven passes


def _swiglu_gradient(gradient: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(inputs)
    (gate, up), (by_gate, by_up) = inputs.chunk(2, -1), result.chunk(2, -1)
    torch.ops.aten.silu_backward(gradient, gate, grad_input=by_gate).mul_(up)
    torch.ops.aten.silu(gate, out=by_up).mul_(gradient)
    return result
