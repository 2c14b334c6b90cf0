"""What a config means for the devices. With `trainer.accelerator=cpu`, nothing here touches CUDA."""

from collections.abc import Iterator

import torch

from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, invalid
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.ranks import Ranks
from nemo_kd.processes.team import Team

# Transformer Engine, cuDNN, Triton and NVIDIA's build of torch would each round fp32 factors to TF32's 10 bits.
_NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
PRELOAD = "nemo_kd.jobs.preload"


def uses_gpu(config: RunConfig) -> bool:
    return config.trainer.accelerator != "cpu" and torch.cuda.is_available()


def run_dtype(config: RunConfig) -> torch.dtype:
    if config.trainer.precision == "auto":
        return torch.bfloat16 if uses_gpu(config) and torch.cuda.is_bf16_supported(False) else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[config.trainer.precision]


def ranks_for(config: RunConfig, placement: Placement, team: Team | None = None) -> Ranks:
    variables, timeout = _NO_TF32 if run_dtype(config) == torch.float32 else {}, 60 * config.trainer.timeout_minutes
    return Ranks(placement, None, uses_gpu(config), team, timeout, variables, config.cache, PRELOAD)


def device_problems(config: RunConfig, devices: int) -> Iterator[Problem]:
    if config.trainer.accelerator == "gpu" and not uses_gpu(config):
        yield invalid("trainer.accelerator", "gpu", "finds no GPU. Check the driver, or set it to cpu.")
    elif uses_gpu(config) and devices > (found := torch.cuda.device_count()):
        yield invalid("trainer.devices", devices, f"exceeds the {found} GPU(s). Lower it, or run on the CPU.")
