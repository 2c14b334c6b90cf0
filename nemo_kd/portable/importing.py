"""What has to happen as NeMo, Megatron-Core and `datasets` are imported."""

import functools
import os
import sys
from typing import Any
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
def import_megatron() -> None:
    """Import it without the CUDA allocator that it would compile for its inference engine.

    With the CUDA toolkit and no GPU, compiling raises. It also takes a lock that a killed job never gives back.
    """
    from torch.utils import cpp_extension

    with mock.patch.object(cpp_extension, "load_inline", side_effect=RuntimeError):
        import megatron.core.inference.unified_memory  # noqa: F401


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
