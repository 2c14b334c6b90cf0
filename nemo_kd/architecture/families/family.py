"""What a Hugging Face model family has to say about itself."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from nemo_kd.architecture.description import Activation, Architecture
from nemo_kd.architecture.settings import ArchFields, Settings, lost_settings
from nemo_kd.errors import UserError

ConfigJson = dict[str, Any]
ModuleNames = dict[str, tuple[str, ...]]
"""For each of Megatron's modules, Hugging Face's that it fuses, in order. `{}` is a layer's or an expert's index."""

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "squared_relu",
}
ACTIVATION_NAMES = {ours: theirs for theirs, ours in reversed(ACTIVATIONS.items())}


@dataclass(frozen=True)
class Family:
    model_type: str
    class_prefix: str
    read_config: Callable[[Settings], ArchFields]
    write_config: Callable[[Architecture], ConfigJson]
    modules: ModuleNames
    _: KW_ONLY
    language_model_suffix: str = "ForCausalLM"
    has_classifier: bool = True  # whether `...ForSequenceClassification` exists
    base_prefix: str = "model."  # a checkpoint of the bare base model leaves it out
    transposed: bool = False  # whether the layers' matrices are stored as [in, out]
    loads_in_5: Callable[[Architecture], bool] = lambda arch: True  # transformers 5 refuses some sizes that 4.57 takes
    is_widely_loaded: bool = True  # whether it may stand in for a family that transformers 5 would refuse

    def differences(self, arch: Architecture) -> list[str]:
        """The settings that this family's config would lose. A family holds what survives the round trip."""
        try:
            written = Settings(self.write_config(arch), self.model_type)
            return lost_settings(arch, self.read_config(written), self.model_type)
        except UserError:
            return [field.name for field in fields(arch)]
