"""Megatron's gradient accumulation fusion where Apex, which has its kernels, is absent."""

from types import SimpleNamespace

from megatron.core.tensor_parallel import layers
from torch import Tensor

from nemo_kd.losses.products import add_product


def install() -> None:
    if not layers._grad_accum_fusion_available:
        kernels = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate, wgrad_gemm_accum_fp16=_accumulate)
        layers.fused_weight_gradient_mlp_cuda, layers._grad_accum_fusion_available = kernels, True


def _accumulate(inputs: Tensor, output_gradient: Tensor, weight_gradient: Tensor) -> None:
    add_product(weight_gradient, output_gradient.T, inputs)
