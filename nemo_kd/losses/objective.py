"""Everything that decides what a run minimizes."""

from dataclasses import dataclass, field

from nemo_kd.errors import UserError
from nemo_kd.losses.balancers import Balancer, Dynamic
from nemo_kd.losses.divergences import Divergence
from nemo_kd.losses.divergences.forward_kl import ForwardKL
from nemo_kd.losses.pairs import Pair


@dataclass(frozen=True)
class LogitLoss:
    """How the student's predictions are compared with the teacher's."""

    divergence: Divergence = field(default_factory=ForwardKL)
    temperature: float = 1.0
    scale_by_t2: bool = True
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature <= 0:
            raise UserError(f"temperature={self.temperature} must be above 0.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k={self.top_k} must be at least 1.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p} must be above 0, and at most 1.")


@dataclass(frozen=True, kw_only=True)
class Objective:
    logits: LogitLoss = field(default_factory=LogitLoss)
    logit_layers: tuple[str, str] | None = None  # a student and a teacher layer to read as logits, for the outputs
    pairs: tuple[Pair, ...] = ()
    shared_projection: bool = True
    balancer: Balancer = field(default_factory=Dynamic)

    @property
    def tapped(self) -> list[tuple[str, str]]:
        """The student and teacher layers whose outputs the loss reads."""
        return [(pair.student, pair.teacher) for pair in self.pairs] + (
            [self.logit_layers] if self.logit_layers else []
        )
