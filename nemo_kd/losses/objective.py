"""Everything that decides what a run minimizes."""

from dataclasses import dataclass, field

from nemo_kd.losses.balancers import Balancer, Dynamic
from nemo_kd.losses.head import LogitLoss
from nemo_kd.losses.pairs import Pair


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
