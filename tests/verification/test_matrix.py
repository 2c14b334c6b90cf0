import pytest
import torch

from nemo_kd.verification.cases import CASES, FULL, MIXED, PACK, PP, SP, TP, Case
from nemo_kd.verification.check import check

pytestmark = pytest.mark.stack
SAME_WIDTH = {"hidden_size": 32}
ON_LAYERS = "loss.layers=[decoder.layers.1,decoder.layers.4.mlp]"

# Beyond the layouts that `selftest` offers.
MORE = [
    Case("logits from other layers", 2, f"{ON_LAYERS} balancer.alpha=0.5 {SP}", teacher=SAME_WIDTH),
    Case(
        "equal widths need no projection",
        2,
        f"pairs=final balancer=static balancer.hidden_weight=3 {PP}",
        teacher=SAME_WIDTH,
    ),
    Case(
        "a vocabulary that needs padding",
        2,
        f"loss=tvd loss.top_p=0.8 {TP}",
        student={"vocab_size": 51, "tie_word_embeddings": False},
    ),
    Case("a rank that holds only padding", 2, f"loss=reverse_kl balancer.alpha=0.5 {TP}", student={"vocab_size": 128}),
    Case("more stages than layers", 2, f"{PP} parallel.vpp=2", student={"num_hidden_layers": 2}),
    Case(
        "sliding window, packed, CP=2",
        2,
        f"{PACK} parallel.cp=2",
        student={"model_type": "mistral", "sliding_window": 4},
    ),
    Case("5 steps, matched", 2, f"balancer=matched balancer.kd_loss_scale=2 pairs=minitron {PP} {FULL}", steps=5),
    Case(
        "5 steps, DP=2, no overlap",
        2,
        f"{MIXED} parallel.overlap_grad_reduce=false parallel.overlap_param_gather=false",
        steps=5,
    ),
    Case(
        "bf16, TP=2 x PP=2", 4, f"trainer.precision=bf16 pairs=final {SP} {PP}", tolerance=0.2
    ),  # rounding, not a factor
]


@pytest.mark.parametrize("case", [*CASES, *MORE], ids=lambda case: case.name)
def test_run_matches_float64(case, tmp_path):
    accelerator = "gpu" if torch.cuda.device_count() >= case.ranks else "cpu"
    outcome = check(case, tmp_path, [f"trainer.accelerator={accelerator}"])
    assert outcome.over(case.tolerance) == {}
    assert {"loss at step 1", "grad_norm at step 1", "val_kd_logits at step 0"} <= set(outcome.metrics)
    assert len(outcome.weights) > 10
