"""The distillation YAML of NeMo, ModelOpt and Megatron-Bridge, in our keys."""

import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveFloat, PositiveInt

from nemo_kd.config.keys import Section, validate
from nemo_kd.config.objective import ObjectiveConfig, pair_problems
from nemo_kd.errors import Problem, invalid, refuse
from nemo_kd.files.text import read_yaml

if TYPE_CHECKING:
    from nemo_kd.losses import Objective

log = logging.getLogger(__name__)
_OUTPUT_LAYERS = ("output_layer", "output_layer")


class _Upstream(Section):
    logit_layers: tuple[str, str] = _OUTPUT_LAYERS
    intermediate_layer_pairs: list[list[str]] | None = None
    skip_lm_loss: bool | None = None
    kd_loss_scale: PositiveFloat = 1.0
    kd_loss_alpha: float | None = Field(default=None, ge=0, le=1)
    logit_kl_temperature: PositiveFloat = 1.0
    logit_kl_topk: PositiveInt | None = None
    logit_kl_top_p: float | None = Field(default=None, gt=0, le=1)

    def problems(self) -> Iterator[Problem]:
        yield from pair_problems("intermediate_layer_pairs", self.intermediate_layer_pairs)
        if (alpha := self.kd_loss_alpha) is not None and self.skip_lm_loss not in (None, alpha == 1):
            yield invalid("kd_loss_alpha", alpha, f"contradicts skip_lm_loss={self.skip_lm_loss}. Remove one.")


def read_distill_file(path: str | os.PathLike[str]) -> dict[str, dict[str, Any]]:
    """The `loss`, `pairs` and `balancer` groups that mean what the file means upstream."""
    values = read_yaml(path)
    model = values["model"] if isinstance(values.get("model"), dict) else values
    if isinstance(model.get("kd_config"), dict):
        if len(values) > 1 or len(model) > 1:
            log.info("Only kd_config is read from %s. Layout, data and optimizer come from the run's own keys.", path)
        values = model["kd_config"]
    file, problems = validate(_Upstream, values)
    refuse(f"{path}: {problem.text}" for problem in problems)

    balancer = {"name": "dynamic", "alpha": file.kd_loss_alpha, "hidden_weight": None, "kd_loss_scale": None}
    if file.skip_lm_loss is False and file.kd_loss_alpha is None:
        balancer |= {"name": "matched", "kd_loss_scale": file.kd_loss_scale}
    elif file.kd_loss_scale != 1:
        log.info("kd_loss_scale in %s has no effect, as upstream: it needs skip_lm_loss: false.", path)
    return {
        "loss": {
            "temperature": file.logit_kl_temperature,
            "scale_by_t2": False,
            "top_k": file.logit_kl_topk,
            "top_p": file.logit_kl_top_p,
            "layers": None if file.logit_layers == _OUTPUT_LAYERS else list(file.logit_layers),
        },
        "pairs": {"name": "none", "layers": file.intermediate_layer_pairs or None},
        "balancer": balancer,
    }


def objective_from_file(path: str | os.PathLike[str]) -> "Objective":
    config, problems = validate(ObjectiveConfig, read_distill_file(path))
    refuse(f"{path}: {problem.text}" for problem in problems)
    return config.objective()
