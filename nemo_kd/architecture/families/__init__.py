"""The Hugging Face families. To add one, write its file and list it here."""

import importlib

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families.family import Family

# Modules of this folder, each with a `FAMILY`. Of two that hold an architecture, the earlier is exported.
_MODULES = (
    *("llama", "mistral", "qwen2", "qwen3", "nemotron", "gpt2", "mixtral", "qwen3_moe", "mamba2"),
    *("gemma2", "gemma3", "phi3", "smollm3", "qwen2_moe"),
)
_LISTED: list[Family] = [importlib.import_module(f"{__name__}.{module}").FAMILY for module in _MODULES]
FAMILIES = {family.model_type: family for family in _LISTED}


def nearest_family(arch: Architecture, preferred: str | None = None) -> Family:
    """The family that would lose the fewest settings. It holds the architecture if it loses none.

    Among equals, one that transformers 5 loads comes first. So a Llama whose heads don't divide its width is a Mistral
    without a window, which has the same tensors and computes the same. One with biases stays a Llama: only SmolLM3
    could stand in for it, which far fewer tools load.
    """

    def distance(family: Family) -> tuple[int, bool, bool]:
        is_other = family.model_type != preferred
        is_unfit = not family.loads_in_5(arch) or (is_other and not family.is_widely_loaded)
        return len(family.differences(arch)), is_unfit, is_other

    return min(FAMILIES.values(), key=distance)


def has_hf_class(arch: Architecture) -> bool:
    return not nearest_family(arch).differences(arch)
