"""The Hugging Face families. To add one, write its file and list it here."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families.family import Family
from nemo_kd.architecture.families.gemma2 import GEMMA2
from nemo_kd.architecture.families.gemma3 import GEMMA3
from nemo_kd.architecture.families.gpt2 import GPT2
from nemo_kd.architecture.families.llama import LLAMA
from nemo_kd.architecture.families.mamba2 import MAMBA2
from nemo_kd.architecture.families.mistral import MISTRAL
from nemo_kd.architecture.families.mixtral import MIXTRAL
from nemo_kd.architecture.families.nemotron import NEMOTRON
from nemo_kd.architecture.families.phi3 import PHI3
from nemo_kd.architecture.families.qwen2 import QWEN2
from nemo_kd.architecture.families.qwen2_moe import QWEN2_MOE
from nemo_kd.architecture.families.qwen3 import QWEN3
from nemo_kd.architecture.families.qwen3_moe import QWEN3_MOE
from nemo_kd.architecture.families.smollm3 import SMOLLM3

FAMILIES = {
    family.model_type: family
    for family in (
        *(LLAMA, MISTRAL, QWEN2, QWEN3, NEMOTRON, GPT2, MIXTRAL, QWEN3_MOE, MAMBA2),
        *(GEMMA2, GEMMA3, PHI3, SMOLLM3, QWEN2_MOE),
    )
}


def nearest_family(arch: Architecture, preferred: str | None = None) -> Family:
    """The family that would lose the fewest settings. It holds the architecture if it loses none.

    Among equals, one that transformers 5 loads comes first. So a Llama whose heads don't divide its width is a Mistral
    without a window, which has the same tensors and computes the same. One with biases stays a Llama: only SmolLM3
    could stand in for it, which far fewer tools load.
    """

    def distance(family: Family) -> tuple[int, bool, bool]:
        is_other = family.model_type != preferred
        return len(family.differences(arch)), not family.loads_in_5(arch) or (family is SMOLLM3 and is_other), is_other

    return min(FAMILIES.values(), key=distance)


def has_hf_class(arch: Architecture) -> bool:
    return not nearest_family(arch).differences(arch)
