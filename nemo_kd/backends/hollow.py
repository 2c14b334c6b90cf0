"""A model in a backend's modules but with no weights, for whoever lends it those of one layer at a time."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from nemo_kd.backends.sampling import Generator
from nemo_kd.losses import Head


def without_weights() -> AbstractContextManager[object]:
    """Within this, a module's parameters go to the meta device as it gets them. Its buffers stay real."""

    def on_meta(_: object, __: object, weight: nn.Parameter | None) -> nn.Parameter | None:
        if weight is None or weight.is_meta:
            return None
        vars(empty := nn.Parameter(weight.to("meta"), weight.requires_grad)).update(vars(weight))
        return empty

    return nn.modules.module.register_module_parameter_registration_hook(on_meta)  # type: ignore[arg-type]


class Experts(ABC):
    """The routed experts of one layer. Each adds `gate * (activations @ writer.T + bias)` to the hidden state."""

    count: int

    @abstractmethod
    def watching(self, seen: dict[str, Tensor]) -> AbstractContextManager[object]:
        """A pass through the layer leaves "inputs" and "gates" there. An expert that is not picked has a gate of 0."""

    @abstractmethod
    def activations(self, expert: int, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def writer(self, expert: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The parameter that holds its last matrix, that matrix as a view of [outputs, inputs], and its bias."""


class HollowModel(ABC):
    """In fp32, on a rank that is alone. The parameters of its `module` are on torch's meta device."""

    module: Any
    width: int  # of the hidden state between its layers
    is_sequence_first: bool

    @abstractmethod
    def final_states(self, tokens: Tensor) -> Tensor:
        """What its output layer reads, for [rows, length] on the host. They are flattened, in the backend's order."""

    @abstractmethod
    def head(self, final: Tensor) -> Head: ...

    @abstractmethod
    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator: ...

    @abstractmethod
    def experts(self, layer: Any) -> Experts | None: ...
