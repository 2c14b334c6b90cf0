"""The head's kernels, bytes and host syncs on a GPU, forward and backward, counted on meta tensors. Needs no GPU."""

import argparse
import functools
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from inductor_plan import Kernel, planned
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from nemo_kd.config.objective import DIVERGENCES, LossConfig
from nemo_kd.losses import Head, fused_head, head
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.targets import Targets

TOKENS, VOCABULARY, WIDTH = 8192, 128256, 4096
BYTES_A_SECOND, FLOPS = 3.35e12, 989e12  # an H100's peaks, in bf16
aten = torch.ops.aten
_FREE = (aten.empty, aten.empty_like, aten.new_empty, aten.resize_, aten._unsafe_view)
_SYNCS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)


class Traffic(TorchDispatchMode):
    """Takes each operation for one kernel, which reads its inputs and writes its result once."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = self.bytes = self.syncs = self.flops = 0
        self._planned = functools.cache(lambda function: planned(function, self._count))

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = function.overloadpacket, kwargs or {}
        if kind in _SYNCS or (kind is aten._to_copy and kwargs.get("device") == torch.device("cpu")):
            self.syncs += 1
            return 0 if kind is aten._local_scalar_dense else torch.ones_like(args[0], device="cpu")
        if kind in (aten.mm, aten.addmm, aten.addmm_):
            left, right = args[:2] if kind is aten.mm else args[1:3]
            self.flops += 2 * left.numel() * right.size(1)
            self.kernels += 1
            return kwargs["out"] if "out" in kwargs else function(*args, **kwargs)
        result = function(*args, **kwargs)
        if not function.is_view and kind not in _FREE:
            self._count([Kernel(_moved(kind, args, result), None)])
        return result

    def run_compiled(self, function: Any, *arguments: Any) -> Any:
        with _disable_current_modes():
            return self._planned(function)(*arguments)

    def _count(self, kernels: list[Kernel]) -> None:
        self.kernels += sum(kernel.bytes > 0 for kernel in kernels)
        self.bytes += sum(kernel.bytes for kernel in kernels)


def _moved(kind: Any, args: Any, result: Any) -> int:
    read, written = ([each for each in tree_leaves(side) if isinstance(each, Tensor)] for side in (args, result))
    if kind is aten.gather:
        read[0] = written[0]
    elif kind is aten.scatter_add_:
        read[0] = written[0] = read[2]
    elif kind in (aten.copy_, aten.fill_, aten.zero_, aten.new_zeros, aten.new_full, aten.zeros_like, aten.full_like):
        del read[0]
    return sum(each.nbytes for each in read + written)


def measure(loss: LossConfig, compiled: bool, labelled: bool = False, recorded: int = 0) -> Traffic:
    empty = functools.partial(torch.empty, device="meta", dtype=torch.bfloat16)
    student = Head(empty(TOKENS, WIDTH).requires_grad_(), empty(VOCABULARY, WIDTH).requires_grad_())
    teacher: Head | Targets = Head(empty(TOKENS, WIDTH), empty(VOCABULARY, WIDTH))
    if recorded:
        values = empty(TOKENS, recorded + 4, dtype=torch.float32)
        teacher = Targets(recorded=Recorded.unpack(empty(TOKENS, recorded, dtype=torch.long), values))
    labels, traffic = empty(TOKENS, dtype=torch.long) if labelled else None, Traffic()
    torch.compiler.reset()
    choice = {"run": traffic.run_compiled} if compiled else {}
    with mock.patch.object(head, "fastest", lambda loss, *_: replace(loss, **choice)), traffic:
        fused_head(student, teacher, labels, loss=loss.build()).loss.backward()
    return traffic


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cases = {f"`{name}`": (LossConfig(name=name), {}) for name in DIVERGENCES}
    cases["`jsd`, temperature 2, with labels"] = (LossConfig(name="jsd", temperature=2), {"labelled": True})
    cases["`forward_kl`, `top_k=64`"] = (LossConfig(top_k=64), {})
    cases["`forward_kl`, `top_p=0.95`"] = (LossConfig(top_p=0.95), {})
    cases["`forward_kl`, 64 recorded entries"] = (LossConfig(), {"recorded": 64})
    print("| Loss | Kernels | GB | Host syncs | Time beside the products | GB uncompiled |\n" + "|---" * 6 + "|")
    for name, (loss, options) in cases.items():
        fused, plain = (measure(loss, compiled, **options) for compiled in (True, False))
        share = fused.bytes / BYTES_A_SECOND / (fused.flops / FLOPS)
        cells = [
            name,
            fused.kernels,
            f"{fused.bytes / 1e9:.1f}",
            fused.syncs,
            f"{share:.2f}",
            f"{plain.bytes / 1e9:.0f}",
        ]
        print("|", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
