"""The kernels that torch.compile would make of a function for an H100, and the bytes that each moves. Needs no GPU.

The function is traced on meta tensors. Its graph is relabelled as CUDA's, and Inductor's own scheduler fuses it.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import scheduler
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.reinplace import reinplace_inplaceable_ops
from torch._inductor.fx_utils import FakeTensorUpdater
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
H100 = DeviceProperties("cuda", 0, 132, 90, 9, regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048)


class Kernel(NamedTuple):
    bytes: int
    source: str | None  # in Triton


def planned(function: Callable[..., Any], on_call: Callable[[list[Kernel]], None]) -> Callable[..., Any]:
    """The function, for meta tensors. Each call also hands its kernels to `on_call`."""

    def compiler(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        results = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]
        kernels = _kernels(graph)

        def call(_: list[Any]) -> list[Any]:
            on_call(kernels)
            return [
                each if each is None else torch.empty(each.shape, dtype=each.dtype, device="meta") for each in results
            ]

        call._boxed_call = True
        return call

    backend = aot_autograd(
        fw_compiler=compiler, decompositions=select_decomp_table, keep_inference_input_mutations=True
    )
    return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)


def _kernels(graph: torch.fx.GraphModule) -> list[Kernel]:
    fakes = [each for node in graph.graph.nodes for each in tree_leaves(node.meta.get("val"))]
    fakes = [each for each in fakes if isinstance(each, FakeTensor)]
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with V.set_fake_mode(inputs[0].fake_mode):
        reinplace_inplaceable_ops(FakeTensorUpdater(graph), graph.graph)
    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
    for fake in fakes:
        fake.fake_device = CUDA
    try:
        with (
            mock.patch.object(DeviceProperties, "create", return_value=H100),
            mock.patch.object(scheduler, "has_triton", return_value=True),
            mock.patch.object(torch.cuda, "get_device_properties", return_value=H100),
            mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
            mock.patch.object(TritonKernel, "inductor_meta_common", return_value={}),
            V.set_fake_mode(inputs[0].fake_mode),
            V.set_debug_handler(DebugContext()),
        ):
            lowering = GraphLowering(graph, inputs, is_inference=True)
            with V.set_graph_handler(lowering):
                lowering.run(*inputs)
                lowering.init_wrapper_code()
                plan = scheduler.Scheduler(lowering.operations)
                lowering.current_device = CUDA
                kernels = [_kernel(plan, node) for node in plan.nodes]
                return [kernel for kernel in kernels if kernel.bytes]
    finally:
        for fake in fakes:
            fake.fake_device = torch.device("meta")


def _kernel(plan: scheduler.Scheduler, node: Any) -> Kernel:
    """Counts the loads and stores in the Triton source, as the scheduler's own estimate misses a second loop."""
    if not hasattr(node, "group"):  # one of torch's own kernels, or none
        return Kernel(node.get_read_write_buffers_sizes(), None)
    with mock.patch.object(
        TritonKernel, "codegen_kernel", autospec=True, side_effect=TritonKernel.codegen_kernel
    ) as spy:
        source = plan.get_backend(CUDA).generate_kernel_code_from_nodes(node.get_nodes())
    arguments, buffers, *_ = spy.call_args.args[0].args.python_argdefs()
    pointers = re.findall(r"tl\.(?:load|store|atomic_add)\((\w+)", source)
    names = dict(zip((argument.name for argument in arguments), buffers, strict=True))
    return Kernel(
        sum(int(V.graph.get_numel(names[each])) * V.graph.get_dtype(names[each]).itemsize for each in pointers), source
    )
