from dataclasses import replace

import pytest

from nemo_kd.verification import answers
from nemo_kd.verification.cases import PP, TP, Case
from nemo_kd.verification.check import check
from nemo_kd.verification.reference import Reference
from tests.verification.holding import assert_matches_float64
from tests.verification.matrix import MATRIX, ON_EVERY_CHANGE

pytestmark = [pytest.mark.stack, pytest.mark.gpu]
IN_THE_CONTAINER = ("a teacher in transformers", "TP=2 x PP=2", "resumed from DP=2 at TP=2", "bf16, resumed")


def marked(case):
    marks = [pytest.mark.container] * (case.name in IN_THE_CONTAINER)
    return pytest.param(case, marks=marks + [pytest.mark.exhaustive] * (case not in ON_EVERY_CHANGE), id=case.name)


@pytest.mark.parametrize("case", list(map(marked, MATRIX.values())))
def test_run_matches_float64(case, tmp_path, caplog):
    assert_matches_float64(case, tmp_path, caplog)


def test_the_tolerance_for_lora_shows_a_gradient_that_is_off_by_a_hundredth(tmp_path):
    class Faulty(Reference):
        def effective(self, name):
            weight = super().effective(name)
            if name == "model.layers.2.mlp.down_proj.weight" and weight.requires_grad:
                weight.register_hook(lambda gradient: 1.01 * gradient)
            return weight

    case = replace(MATRIX["LoRA, full recompute, resumed"], resumed_with=None)
    wrong = check(case, tmp_path, reference=Faulty).wrong()
    assert "base_model.model.model.layers.2.mlp.down_proj.lora_B.weight" in wrong


def test_following_a_bf16_runs_near_ties_hides_no_wrong_temperature(tmp_path, monkeypatch):
    winners = answers._winners
    monkeypatch.setattr(answers, "_winners", lambda logits, *more: winners(logits / 1.5, *more))
    assert len(check(MATRIX["bf16, on-policy"], tmp_path).wrong()) > 10


COMPILED = [
    Case("forward KL, PP=2", 2, f"balancer=matched {PP} log.samples=0 on_policy.max_new_tokens=256"),
    Case("JSD, top-p, TP=2", 2, f"loss=jsd loss.top_p=0.8 loss.temperature=2 balancer.alpha=0.5 {TP}"),
]


@pytest.mark.parametrize(
    "case", [COMPILED[0], pytest.param(COMPILED[1], marks=pytest.mark.exhaustive)], ids=lambda case: case.name
)
def test_run_with_a_compiled_head_matches_float64(case, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NEMO_KD_COMPILE", "1")
    assert_matches_float64(case, tmp_path, caplog)
