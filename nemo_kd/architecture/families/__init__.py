"""The Hugging Face families, and which of them holds an architecture. To add one, write its file and list it here."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from nemo_kd.architecture.description import ATTENTION, Architecture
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
    return not arch.is_native or not nearest_family(arch).differences(arch)


def export_warning(arch: Architecture, key: Callable[[str], str], source: Architecture | None = None) -> str | None:
    """`key` spells a size as the user sets it. No size that is offered is larger than that of the `source`."""
    if loads_in_both(arch):
        return None
    family = nearest_family(arch)
    if lost := family.differences(arch):
        settings = ", ".join(f"{name}={getattr(arch, name)}" for name in lost[:3])
        fault = f"No Hugging Face class holds this model: the nearest, {family.class_prefix}, can't have {settings}."
    else:
        fault = f"transformers 5 won't load a {family.class_prefix} of these sizes, although 4.57 will."
    possible = (each for each in _nearby(arch) if all(each[name] <= getattr(source, name, each[name]) for name in each))
    by_distance = sorted(possible, key=lambda each: sum(abs(each[name] / getattr(arch, name) - 1) for name in each))
    offers: list[str] = []
    for sizes in by_distance[:20]:
        offer = " ".join(f"{key(name)}={size}" for name, size in sizes.items() if size != getattr(arch, name))
        if len(offers) < 2 and offer not in offers and loads_in_both(replace(arch, **sizes)):  # type: ignore[arg-type]
            offers.append(offer)
    return f"{fault} The nearest sizes that load in both 4.57 and 5 are {', or '.join(offers)}." if offers else fault


def loads_in_both(arch: Architecture) -> bool:
    if not arch.is_native:  # it has been built from its config
        return True
    family = nearest_family(arch)
    return not family.differences(arch) and family.loads_in_5(arch)


def _nearby(arch: Architecture) -> Iterator[dict[str, int]]:
    """Widths and head counts that divide as some class wants them to."""
    if not arch.has(ATTENTION):
        step = arch.mamba_num_groups
        counts = range(step, 2 * max(arch.mamba_num_heads or 0, arch.hidden_size) + 1, step)
        yield from ({"mamba_num_heads": n} for n in counts if n * arch.mamba_head_dim % arch.hidden_size == 0)
        return
    ungrouped = arch.num_query_groups == arch.num_attention_heads
    heads_fill_the_width = arch.position_embedding_type == "learned_absolute"  # as in GPT-2
    step = 1 if ungrouped else arch.num_query_groups
    for heads in range(step, 2 * arch.num_attention_heads + 1, step):
        below = arch.hidden_size // heads * heads
        for width in [heads * arch.kv_channels] if heads_fill_the_width else filter(None, (below, below + heads)):
            groups = heads if ungrouped else arch.num_query_groups
            yield {"hidden_size": width, "num_attention_heads": heads, "num_query_groups": groups}
