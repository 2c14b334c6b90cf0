"""What a config means for the devices. With `trainer.accelerator=cpu`, nothing here touches CUDA."""

from collections.abc import Iterator

import torch

from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, invalid


def uses_gpu(config: RunConfig) -> bool:
    return config.trainer.accelerator != "cpu" and torch.cuda.is_available()


def run_dtype(config: RunConfig) -> torch.dtype:
    if config.trainer.precision == "auto":
        return torch.bfloat16 if uses_gpu(config) and torch.cuda.is_bf16_supported(False) else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[config.trainer.precision]


def device_problems(config: RunConfig, devices: int) -> Iterator[Problem]:
    if config.trainer.accelerator == "gpu" and not uses_gpu(config):
        yield invalid("trainer.accelerator", "gpu", "finds no GPU. Check the driver, or set it to cpu.")
    elif uses_gpu(config) and devices > (found := torch.cuda.device_count()):
        yield invalid("trainer.devices", devices, f"exceeds the {found} GPU(s). Lower it, or run on the CPU.")
