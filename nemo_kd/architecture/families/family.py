"""What a Hugging Face model family has to say about itself."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from nemo_kd.architecture.description import Activation, Architecture
from nemo_kd.architecture.settings import Fields, Settings, build
from nemo_kd.errors import UserError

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


@dataclass(frozen=True, kw_only=True)
class Family:
    """`modules` maps each of Megatron's modules to the Hugging Face modules that it fuses, in order.

    `{}` stands for a layer's or an expert's index.
    """

    model_type: str
    class_prefix: str
    read_config: Callable[[Settings], Fields]
    write_config: Callable[[Architecture], dict[str, Any]]
    modules: dict[str, tuple[str, ...]]
    language_model_suffix: str = "ForCausalLM"
    has_classifier: bool = True  # whether `...ForSequenceClassification` exists
    base_prefix: str = "model."  # a checkpoint of the bare base model leaves it out
    transposed: bool = False  # whether the layers' matrices are stored as [in, out]
    loads_in_5: Callable[[Architecture], bool] = lambda arch: True  # transformers 5 refuses some sizes that 4.57 takes

    def differences(self, arch: Architecture) -> list[str]:
        """The settings that this family's config would lose. A family holds what survives the round trip."""
        try:
            held = build(self.read_config(Settings(self.write_config(arch), self.model_type)), self.model_type)
        except UserError:
            return [field.name for field in fields(arch)]
        return [field.name for field in fields(arch) if getattr(held, field.name) != getattr(arch, field.name)]
