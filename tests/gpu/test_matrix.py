"""The matrix on the GPU's code path, with Transformer Engine."""

import pytest

from nemo_kd.verification.cases import ENDS, LORA, SP, Case, in_bf16
from tests.simulation import simulated_gpus
from tests.verification import matrix
from tests.verification.features import KEYS, combined, features_of
from tests.verification.holding import assert_matches_float64

pytestmark = pytest.mark.stack
MORE = [
    Case("from torch's layers", 1, f"{ENDS} trainer.local_layers=true", 4, resumed_with="trainer.local_layers=false"),
    Case("from a CPU to a GPU", 1, f"{ENDS} trainer.accelerator=cpu", 4, resumed_with="trainer.accelerator=gpu"),
    Case("from a GPU to a CPU", 1, ENDS, 4, resumed_with="trainer.accelerator=cpu"),
    in_bf16("LoRA, TP=2, SP", 2, f"{LORA} {SP}", steps=3, tolerance=0.025),  # as "bf16, LoRA"
    combined("bf16, quantized"),
]
MATRIX = matrix.MATRIX | {case.name: case for case in MORE}
ON_EVERY_CHANGE = [
    *("bf16, TP=2, SP x PP=2", "bf16, CP=2, sliding window", "bf16, on-policy", "bf16, quantized"),
    *("bf16, packed, sliding window, selective recompute", "bf16, token rows, resumed", "bf16, no teacher"),
    *("from a CPU to a GPU", "on-policy, TP=2, top-p"),
    "DP, PP, EP, packed, selective recompute, bf16, tvd, top-k, pairs, matched, labels",
    "SP, CP, bf16, transformers teacher, own prompt, cross-tokenizer, jsd, top-k, top-p, temperature, static, Mamba",
    "TP, packed, selective recompute, bf16, transformers teacher, skew_reverse_kl, top-p, static, quantized",
    "VPP, packed, full recompute, bf16, skew_kl, top-k, static, experts",
    "full recompute, bf16, recorded teacher, reverse_kl, static, FP8",
    "served teacher, full recompute, transformers student, skew_kl, matched, labels, bf16, several teachers",
    "bf16, an FP8 teacher",
    *(f"bf16, {name} learns, packed" for name in ("Qwen3.5", "GPT-OSS")),
    "both in transformers, DP=2, resumed",
]
IN_THE_CONTAINER = ("bf16, TP=2, SP x PP=2", "experts, resumed with torch's layers")


def marked(case):
    marks = [pytest.mark.simulated_gpu(case.ranks)] + [pytest.mark.container] * (case.name in IN_THE_CONTAINER)
    return pytest.param(case, marks=marks + [pytest.mark.exhaustive] * (case.name not in ON_EVERY_CHANGE), id=case.name)


@pytest.mark.parametrize("case", list(map(marked, MATRIX.values())))
def test_run_matches_float64(case, tmp_path, caplog):
    assert_matches_float64(case, tmp_path, caplog)
    assert "GPU available: True (cuda), used: True" in (tmp_path / "run/logs/rank_0.log").read_text()


def test_every_feature_meets_bf16_on_every_change():
    in_bf16 = [features_of(MATRIX[name]) for name in ON_EVERY_CHANGE if MATRIX[name].bf16]
    assert set().union(*in_bf16) == set(KEYS)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    "name", ["bf16, packed", pytest.param("resumed from DP=2 at TP=2", marks=pytest.mark.exhaustive)]
)
def test_so_does_a_run_on_a_gpu_without_the_engine(name, tmp_path, caplog):
    with simulated_gpus(has_engine=False):
        assert_matches_float64(MATRIX[name], tmp_path, caplog)
    assert "Transformer Engine can't be imported" in caplog.text
