"""NCCL's rules, on groups that gloo carries."""

import weakref

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nemo_kd.portable import cpu
from tests.simulation.card import DeviceFault, gpu

groups = {}  # by name


def check(name, args, given, on_host):
    group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
    if group.group_name not in groups:
        return
    if name == "barrier":
        gpu.wait("a barrier")
    elif on_host:
        raise DeviceFault(f"NCCL's {name} got a tensor on the host.")
    elif not all(map(torch.ops.aten.is_non_overlapping_and_dense, given)):
        raise DeviceFault(f"NCCL's {name} got a tensor with gaps.")
    elif any(tensor.dtype == torch.int16 for tensor in given):
        raise DeviceFault("NCCL has no int16.")


def _unless_empty(gather):
    """NCCL passes over a gather of nothing, which NeMo's progress printer makes on one rank alone."""
    return lambda group, output, *more, **options: gather(group, output, *more, **options) if output.numel() else None


def _averaging_integers(reduce):
    """NCCL rounds their mean towards zero, where gloo refuses."""

    def run(group, tensors, options):
        if options.reduceOp != dist.ReduceOp.AVG or tensors[0].is_floating_point():
            return reduce(group, tensors, options)
        options.reduceOp = dist.ReduceOp.SUM
        reduce(group, tensors, options).wait()
        tensors[0].div_(group.size(), rounding_mode="trunc")

    return run


def install():
    make_group, object_device, wait = c10d._new_process_group_helper, c10d._get_object_coll_device, dist.Work.wait
    awaited = weakref.WeakSet()

    def new_group(size, rank, ranks, backend, store, name, **options):
        group, own_store = make_group(size, rank, ranks, "gloo", store, name, **options | {"backend_options": None})
        if backend == "nccl" and own_store is not None:
            groups[name], c10d._world.pg_map[group] = group, (backend, own_store)
        return group, own_store

    def wait_once(work, *args):
        """NCCL's work may be awaited again, where a send of gloo's would block. gloo's own copies don't count."""
        with torch._C._DisableTorchDispatch():
            return work in awaited or awaited.add(work) or wait(work, *args)

    c10d._new_process_group_helper, dist.Work.wait = new_group, wait_once
    c10d._get_object_coll_device = lambda group=None: (
        "cuda" if (group or dist.group.WORLD).group_name in groups else object_device(group)
    )
    for name in {"_allgather_base", "all_gather_single"} & set(dir(dist.ProcessGroup)):
        setattr(dist.ProcessGroup, name, _unless_empty(getattr(dist.ProcessGroup, name)))
    dist.ProcessGroup.allreduce = _averaging_integers(dist.ProcessGroup.allreduce)
    cpu._gather_uneven_parts()
