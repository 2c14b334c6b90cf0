"""The `loss.*`, `pairs.*` and `balancer.*` keys."""

import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from nemo_kd.config.keys import Section, Trait, UsedBy
from nemo_kd.errors import Problem, UserError, invalid, unused

if TYPE_CHECKING:
    from nemo_kd import losses

# Found by their files, as importing them would import torch.
DIVERGENCES = tuple(sorted(file.stem for file in Path(__file__).parents[1].glob("losses/divergences/[!_]*.py")))
FINAL_NORM = "decoder.final_layernorm"


class LossConfig(Section):
    name: Literal[DIVERGENCES] = "forward_kl"  # type: ignore[valid-type]
    """The divergence; `loss=NAME` sets it."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits."""
    scale_by_t2: bool = True
    """Multiply the divergence by the temperature squared, which keeps the gradient's size."""
    beta: float | None = Field(default=None, gt=0, lt=1)
    """The mixing share. Default: 0.5 for `jsd`, 0.1 for the skew divergences."""
    top_k: PositiveInt | None = None
    """Compare only the teacher's top-k logits, and one bucket for the rest. Default: all entries."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """The same, for the fewest entries that hold this much of the teacher's mass. Default: 1."""
    layers: Annotated[tuple[str, str] | None, Trait.PUBLIC] = None
    """A student and a teacher layer whose outputs are read as the logits. Default: the output layers."""
    target: Annotated[str | None, Trait.PUBLIC] = Field(default=None, alias="_target_")
    """Your own subclass of `nemo_kd.losses.Divergence`, as `module.Class`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Its arguments. They may also stand beside `_target_`."""

    @model_validator(mode="before")
    @classmethod
    def _gather_arguments(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not values.get("_target_"):
            return values
        own = {name for name in cls.model_fields if name != "beta"} | {"_target_"}
        extra = {key: value for key, value in values.items() if key not in own and value is not None}
        return {key: values[key] for key in own & set(values)} | {"arguments": (values.get("arguments") or {}) | extra}

    def problems(self) -> Iterator[Problem]:
        if self.beta is not None and not hasattr(self._divergence_class(), "beta"):
            yield self.unused("loss.beta", f"doesn't apply to loss={self.name}. Remove it.")
        if self.target and self.name != "forward_kl":
            yield invalid("loss", self.name, f"and loss._target_={self.target} each name a divergence. Remove one.")
        if self.arguments and not self.target:
            yield unused("loss.arguments", "without loss._target_. Remove it.")

    def build(self) -> "losses.LogitLoss":
        from nemo_kd import losses

        beta = {} if self.beta is None else {"beta": self.beta}
        divergence = self._users_own(self.target) if self.target else self._divergence_class()(**beta)
        return losses.LogitLoss(divergence, self.temperature, self.scale_by_t2, self.top_k, self.top_p)

    def _divergence_class(self) -> "type[losses.Divergence]":
        from nemo_kd.losses.divergences import divergence_class

        return divergence_class(self.name)

    def _users_own(self, target: str) -> "losses.Divergence":
        from nemo_kd.losses import Divergence

        try:
            found = pkgutil.resolve_name(target)
            # Nothing else is ever called, so a config can't name `os.system`.
            if not (isinstance(found, type) and issubclass(found, Divergence)):
                raise TypeError("it is not a subclass of nemo_kd.losses.Divergence")
            return found(**self.arguments)
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise UserError(f"loss._target_={target} can't be used: {error}.") from error


def pair_problems(key: str, pairs: list[list[str]] | None) -> Iterator[Problem]:
    for pair in pairs or []:
        if len(pair) < 2 or pair[2:] not in ([], ["cosine"], ["mse"]):
            text = f"{key} has {pair}. Write [STUDENT,TEACHER], with cosine or mse as an optional third item."
            yield Problem(key, "invalid", text)


class PairsConfig(Section):
    name: Literal["none", "final", "minitron"] = "none"
    """Layer pairs for hidden-state distillation; `pairs=NAME` sets it."""
    layers: Annotated[list[list[str]] | None, Trait.PUBLIC] = None
    """Your own pairs, in its place: `[[STUDENT,TEACHER],[STUDENT,TEACHER,mse]]`. The loss is `cosine` unless named."""
    projection: Literal["shared", "per_pair"] = "shared"
    """One learned projection from the student's width to the teacher's, or one for each pair."""

    @property
    def any(self) -> bool:
        return self.name != "none" if self.layers is None else bool(self.layers)

    def problems(self) -> Iterator[Problem]:
        yield from pair_problems("pairs.layers", self.layers)
        if self.projection != "shared" and not self.any:
            yield self.unused("pairs.projection", "has no effect without pairs. Remove it, or choose pairs.")

    def resolve(self, student_depth: int, teacher_depth: int) -> list[list[str]]:
        if self.layers is not None:
            return self.layers
        # Minitron paired the 13th of 16 layers with the 29th of 32: three from the end in both.
        late = [f"decoder.layers.{max(depth - 3, 0)}" for depth in (student_depth, teacher_depth)]
        return {"none": [], "final": [[FINAL_NORM] * 2], "minitron": [["embedding"] * 2, late]}[self.name]


class BalancerConfig(Section):
    name: Literal["dynamic", "static", "matched"] = "dynamic"
    """How the terms add up; `balancer=NAME` sets it."""
    alpha: float | None = Field(default=None, ge=0, le=1)
    """The share of distillation; the rest is the language-model loss. Not for `matched`. Default: 1."""
    hidden_weight: NonNegativeFloat | None = None
    """The weight of the pairs, for `static`. Default: 1."""
    kd_loss_scale: PositiveFloat | None = None
    """The size of distillation against the language-model loss, for `matched`. Default: 1."""

    def problems(self) -> Iterator[Problem]:
        users = {"alpha": ("dynamic", "static"), "hidden_weight": ("static",), "kd_loss_scale": ("matched",)}
        for key in self._given():
            if self.name not in users[key]:
                way_out = f"Remove it, or use balancer={users[key][0]}."
                yield self.unused(f"balancer.{key}", f"doesn't apply to balancer={self.name}. {way_out}")

    def _given(self) -> dict[str, float]:
        return self.model_dump(exclude={"name"}, exclude_none=True)

    def build(self) -> "losses.objective.Balancer":
        from nemo_kd import losses

        return {"dynamic": losses.Dynamic, "static": losses.Static, "matched": losses.Matched}[self.name](
            **self._given()
        )


class ObjectiveConfig(Section):
    loss: Annotated[LossConfig, UsedBy.TRAIN_AND_RECORD] = LossConfig()
    pairs: PairsConfig = PairsConfig()
    balancer: BalancerConfig = BalancerConfig()

    def problems(self) -> Iterator[Problem]:
        if self.balancer.alpha == 0 and self.pairs.any:
            yield unused("pairs", "with balancer.alpha=0. Set pairs=none, or raise balancer.alpha.")
        if self.balancer.hidden_weight is not None and not self.pairs.any:
            yield self.unused("balancer.hidden_weight", "has no effect without pairs. Choose some.")

    def objective(self, student_depth: int = 0, teacher_depth: int = 0) -> "losses.Objective":
        """The depths place the layers of `pairs=minitron`."""
        from nemo_kd import losses

        return losses.Objective(
            logits=self.loss.build(),
            logit_layers=self.loss.layers,
            pairs=tuple(losses.Pair(*pair) for pair in self.pairs.resolve(student_depth, teacher_depth)),
            shared_projection=self.pairs.projection == "shared",
            balancer=self.balancer.build(),
        )
