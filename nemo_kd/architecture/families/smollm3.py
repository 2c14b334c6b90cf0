"""SmolLM3: a Llama in which some layers have no rotary positions."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.families import llama, rope
from nemo_kd.architecture.families.family import ConfigJson, Family, layer_numbers, layer_types, read_windows
from nemo_kd.architecture.settings import ArchFields, Settings


def read_config(config: Settings) -> ArchFields:
    layers, period = layer_numbers(config), max(config.integer("no_rope_layer_interval", 4), 1)
    rotates = config.sequence("no_rope_layers") or [(layer + 1) % period for layer in layers]  # despite its name
    if len(rotates) < len(layers):
        raise config.error("no_rope_layers", f"It needs a 0 or a 1 for each of the {len(layers)} layers.")
    without, slides = tuple(layer for layer in layers if not rotates[layer]), config.flag("use_sliding_window", False)
    own = read_windows(config, (slides and layer in without for layer in layers), default=None)
    if own["sliding_window"] and not slides:
        raise config.error("layer_types", "Without use_sliding_window, only some of transformers' kernels follow it.")
    own |= {
        "layers_without_rope": without,
        "num_query_groups": config.integer("num_key_value_heads", 4),
        "share_embeddings_and_output_weights": config.flag("tie_word_embeddings", True),
    }
    return llama.read_decoder(config) | rope.read_rope(config, default_base=2e6) | llama.read_bias(config) | own


def write_config(arch: Architecture) -> ConfigJson:
    return llama.write_config(arch) | {
        "no_rope_layers": [int(layer not in arch.layers_without_rope) for layer in range(arch.num_layers)],
        "use_sliding_window": arch.sliding_window is not None,
        "sliding_window": arch.sliding_window,
        "layer_types": layer_types(arch),
    }


FAMILY = Family("smollm3", "SmolLM3", read_config, write_config, llama.MODULES, is_widely_loaded=False)
