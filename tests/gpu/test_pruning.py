import json
from unittest import mock

import pytest
import torch

from nemo_kd import prepare, prune
from nemo_kd.checkpoints import open_model
from nemo_kd.processes.placement import END_CHAIN
from nemo_kd.pruning import stack
from tests.generation.helpers import alone, write_rows
from tests.pruning.helpers import hf_logits
from tests.ranks import run_ranks
from tests.tiny import tiny_hf
from tests.training_runs import arguments, run_train

pytestmark = [pytest.mark.stack, pytest.mark.simulated_gpu(1)]
FEW_TOKENS = ["--depth-tokens", "256", "--width-tokens", "256", "--refit-tokens", "512", "--seq-length", "32"]
CUT = ["--num-layers", "3", "--hidden-size", "24", "--ffn-hidden-size", "20", "--num-query-groups", "1"]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", CUT),
        pytest.param(
            "gpt_oss", [*CUT[:2], "--num-experts", "3", "--ffn-hidden-size", "24"], marks=pytest.mark.exhaustive
        ),
        pytest.param("qwen2_moe", [*CUT[:4], "--num-experts", "3"], marks=pytest.mark.exhaustive),
        pytest.param("llama", ["--parameters", "70%"], marks=pytest.mark.exhaustive),
        *(
            pytest.param(name, [*CUT[:2], *CUT[4:6]], marks=pytest.mark.exhaustive)
            for name in ("gemma2", "qwen3", "gpt2", "phi3")
        ),
    ],
)
def test_a_gpu_makes_the_student_that_a_cpu_does(family, flags, tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog.\n" * 40)
    source, flags = str(tiny_hf(tmp_path / "source", family)), [*flags, *FEW_TOKENS, "--data", f"{tmp_path}/text.txt"]
    monkeypatch.setenv("NEMO_KD_CACHE", str(tmp_path / "cache of the GPU"))
    assert prune.main([source, f"{tmp_path}/gpu", *flags]) == 0 and "Pruning on cuda" in capsys.readouterr().err
    monkeypatch.setenv("NEMO_KD_CACHE", str(tmp_path / "cache of the CPU"))
    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        assert prune.main([source, f"{tmp_path}/cpu", *flags]) == 0 and "Pruning on cpu" in capsys.readouterr().err
    on_gpu, on_cpu = (json.loads((tmp_path / name / "pruning.json").read_text()) for name in ("gpu", "cpu"))
    assert on_gpu["refit"] and all(on_gpu[key] == on_cpu[key] for key in ("layers", "width", "after"))
    torch.testing.assert_close(hf_logits(tmp_path / "gpu"), hf_logits(tmp_path / "cpu"), atol=1e-3, rtol=0)


def test_a_job_with_one_gpu_prunes_for_a_run_on_several(job, tmp_path, monkeypatch, capsys):
    """From prompts alone, which the source answers there."""
    prompts = write_rows(tmp_path / "prompts.jsonl", alone([[5 + row, 6, 7] for row in range(8)]))
    keys = {"student.prune.num_layers": 1, "pairs": None, "data.path": prompts, "data.val_fraction": 0}
    keys |= {f"student.prune.{name}_tokens": 64 for name in ("depth", "refit")} | {"on_policy.fraction": 1}
    keys |= {"on_policy.max_new_tokens": 2, "cache_dir": tmp_path / "cache", "trainer.max_steps": 1}
    with monkeypatch.context() as in_the_job:
        in_the_job.setenv(END_CHAIN, str(tmp_path / "end"))
        in_the_job.setattr(torch.cuda, "device_count", lambda: 1)
        assert prepare.main(arguments(job, keys, {"trainer.accelerator": "gpu", "trainer.devices": 2})) == 0
    assert "Pruning on cuda" in capsys.readouterr().err
    run = run_train(tmp_path / "run", job, keys, {"trainer.devices": 2})
    assert "Pruning on" not in capsys.readouterr().err and open_model(run).architecture.num_layers == 1


def _room(store):
    at_first = stack.room()
    torch.empty(torch.cuda.mem_get_info()[0] // 2, dtype=torch.uint8, device="cuda")  # dropped at once
    return at_first, stack.room()


def test_what_the_allocator_keeps_counts_as_room_for_layers():
    ((at_first, later),) = run_ranks(_room, 1, join=False)
    assert later == pytest.approx(at_first, rel=0.01) and later > 2**20
