"""Megatron's gradient accumulation fusion on any device.

It would need Apex, whose kernel also lets cuBLAS round fp32 factors to half precision.
"""

from types import SimpleNamespace

from megatron.core.tensor_parallel import layers
from torch import Tensor

from nemo_kd.losses.products import add_product


def install() -> None:
    kernels = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate, wgrad_gemm_accum_fp16=_accumulate)
    layers.fused_weight_gradient_mlp_cuda, layers._grad_accum_fusion_available = kernels, True


def _accumulate(inputs: Tensor, output_gradient: Tensor, weight_gradient: Tensor) -> None:
    add_product(weight_gradient, output_gradient.T, inputs)
