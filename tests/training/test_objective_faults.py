"""Edge cases of the objective, through whole runs. Splits, stages and recompute are in the gradient matrix."""

import json
import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from nemo_kd import train
from tests.checkpoints.helpers import hf_logits
from tests.tiny import tiny_hf
from tests.training_runs import arguments, assert_same_run, rows, run_train

pytestmark = pytest.mark.stack
ONE_STEP = {"trainer.max_steps": 1, "data.val_fraction": 0, "balancer.alpha": 0.5}


def write(file, *examples):
    """Each example is its ids, and the positions that count."""
    lines = [
        {"input_ids": ids, "labels": [t if at in kept else -100 for at, t in enumerate(ids)]} for ids, kept in examples
    ]
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return {"data.path": file}


def test_the_mean_is_over_tokens_not_micro_batches(job, tmp_path):
    ids = torch.tensor([[3, 4, 5, 6], [7, 8, 9, 10]])
    data = write(tmp_path / "rows.jsonl", (ids[0].tolist(), [3]), (ids[1].tolist(), [1, 2, 3]))
    run = run_train(tmp_path / "run", job, ONE_STEP, data, {"data.global_batch_size": 2, "data.micro_batch_size": 1})
    each = cross_entropy(hf_logits(job["student.path"], ids)[:, :-1].mT, ids[:, 1:], reduction="none")
    assert rows(run)[0]["lm"] == pytest.approx(float((each[0, 2] + each[1].sum()) / 4), abs=1e-5)


def test_a_context_parallel_rank_with_no_counted_token(job, tmp_path):
    data = write(tmp_path / "rows.jsonl", ([3, 4, 5, 6], [1, 2]), ([7, 8, 9], [2]))  # all in the first rank's quarter
    split = run_train(tmp_path / "split", job, ONE_STEP, data, {"parallel.cp": 2})
    assert_same_run(split, run_train(tmp_path / "whole", job, ONE_STEP, data), tolerance=1e-5)


@pytest.mark.parametrize("balancer", ["static", "dynamic", "matched"])
def test_a_student_equal_to_its_teacher(job, tmp_path, balancer):
    keys = {"teacher.path": job["student.path"], "balancer": balancer, "optim.lr": 0, "trainer.max_steps": 2}
    for row in rows(run_train(tmp_path / "run", job, keys)):
        assert row["kd_logits"] == 0 and abs(row["kd_hidden"]) < 1e-6
        assert math.isfinite(row["loss"] + row["grad_norm"])


def test_a_divergence_of_ones_own(job, tmp_path):
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss/mine.yaml").write_text("_target_: my_losses.Scaled\nfactor: 3\n")
    (tmp_path / "my_losses.py").write_text(
        "from nemo_kd.losses import Divergence\n"
        "class Scaled(Divergence):\n"
        "    def __init__(self, factor): self.factor = factor\n"
        "    def terms(self, log_t, log_s): return self.factor * log_t.exp() * (log_t - log_s)\n"
    )
    keys = {"pairs": "none", "trainer.max_steps": 1}
    argv = arguments(job, keys, {"loss": "mine", "out_dir": tmp_path / "mine"})
    assert train.main([*argv, "--config-dir", str(tmp_path)]) == 0
    (ours,), (plain,) = rows(tmp_path / "mine"), rows(run_train(tmp_path / "plain", job, keys))
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((3 * plain["loss"], 3 * plain["grad_norm"]), rel=1e-5)


def test_a_pair_on_one_expert_is_refused(job, tmp_path, capsys):
    pair = "[[decoder.layers.0,decoder.layers.0.mlp.experts.local_experts.1]]"
    run_train(
        tmp_path / "run", job, {"teacher.path": tiny_hf(tmp_path / "moe", "mixtral"), "pairs.layers": pair}, status=2
    )
    assert "depend on the routing" in capsys.readouterr().err
