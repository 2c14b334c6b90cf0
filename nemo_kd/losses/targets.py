"""What the fused loss compares the student with."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nemo_kd.losses.chunk import ChunkLoss, LogitChunk
from nemo_kd.losses.products import product
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.vocabulary import Shard


class Head(NamedTuple):
    """Logits that have not been multiplied out."""

    hidden: Tensor  # [tokens, width]
    weight: Tensor  # [this rank's share of the vocabulary, width]

    def logits(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Of a few tokens, outside autograd."""
        return self.finish(product(self.hidden[rows], self.weight.T))

    def finish(self, products: Tensor) -> Tensor:
        """Makes logits of them, in place."""
        return products

    def with_hidden(self, hidden: Tensor) -> "Head":
        return Head(hidden, self.weight)


class CappedHead(Head):
    """Its logits approach `cap` and never reach it, as Gemma 2's do."""

    cap: float

    def __new__(cls, hidden: Tensor, weight: Tensor, cap: float) -> "CappedHead":
        head = super().__new__(cls, hidden, weight)
        head.cap = cap
        return head

    def finish(self, products: Tensor) -> Tensor:
        return products.div_(self.cap).tanh_().mul_(self.cap)

    def slopes(self, logits: Tensor) -> Tensor:
        """The derivative of each logit by its product."""
        return (logits / self.cap).square_().neg_().add_(1)

    def with_hidden(self, hidden: Tensor) -> "CappedHead":
        return CappedHead(hidden, self.weight, self.cap)


@dataclass(frozen=True, kw_only=True)
class Targets:
    """A teacher's predictions, with a row for each loss token: whole distributions, or a few entries of each.

    A subclass can put a loss of its own in the place of each chunk's, and add to what a step reports.
    """

    head: Head | None = None
    recorded: Recorded | None = None

    is_plain = True  # whether `chunk_loss` is the divergence between the two models' logits, and nothing else

    def shard(self, student: Shard) -> Shard:
        """How the vocabulary of `head` is split over the ranks."""
        return student

    def chunk_loss(self, loss: ChunkLoss, chunk: LogitChunk, rows: slice) -> Tensor:
        """For the chunk that holds these `rows`."""
        return loss(chunk)

    def for_trial(self, shard: Shard, columns: int, rows: Tensor) -> "Targets":
        """As this rank would have them alone, for made-up logits. `rows` has a small number for each of their rows."""
        return self

    def divergence_alone(self) -> "Targets":
        """Without any further term that `chunk_loss` has."""
        return self

    def totals(self, score_teacher: bool) -> dict[str, Tensor]:
        """Further sums over the tokens, under the names of `Sums`."""
        return {}

    def computed(self) -> Head | None:
        """The teacher's predictions of its own tokens, before they were matched to the student's."""
        return self.head

    def parts(self) -> "list[TaughtRows]":
        return [TaughtRows(0, slice(None), self)]


class TaughtRows(NamedTuple):
    """One teacher's share of a micro-batch."""

    teacher: int
    rows: Tensor | slice  # among the loss tokens
    targets: Targets | None


@dataclass(frozen=True, kw_only=True)
class RoutedTargets(Targets):
    by_teacher: list[TaughtRows]

    def parts(self) -> list[TaughtRows]:
        return self.by_teacher

    def divergence_alone(self) -> "RoutedTargets":
        parts = (each._replace(targets=each.targets and each.targets.divergence_alone()) for each in self.by_teacher)
        return RoutedTargets(by_teacher=list(parts))
