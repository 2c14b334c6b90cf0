import json
import re

import pytest
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from nemo_kd import train
from nemo_kd.architecture import Architecture
from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.checkpoints import open_model
from nemo_kd.config.keys import validate
from nemo_kd.config.prune import PruneConfig, candidate_cuts
from nemo_kd.errors import UserError
from nemo_kd.prune import main
from nemo_kd.pruning.calibration import calibration_documents, last_tokens
from tests.pruning.helpers import SAMPLES, TOKENS, hf_logits
from tests.tiny import tiny_hf
from tests.training_runs import arguments, run_train, tiny_job

LLAMA_8B = Architecture(
    num_layers=32,
    hidden_size=4096,
    ffn_hidden_size=14336,
    num_attention_heads=32,
    num_query_groups=8,
    kv_channels=128,
    vocab_size=128256,
    max_positions=8192,
)


def shapes(source=LLAMA_8B, *more, **keys):
    return [cut.pruned_architecture(source) for cut in candidate_cuts(PruneConfig(**keys), source, *more)]


@pytest.mark.parametrize(
    "typed", ["1.5B", "1.5b", " 1500 M", "1500000k", "1.5e9", 1.5e9, "1,500,000,000", "1_500_000_000"]
)
def test_a_budget_as_users_type_it(typed):
    assert PruneConfig(parameters=typed).parameters == 1_500_000_000


@pytest.mark.parametrize("typed", ["1,5B", "1,500M", "4GB", "150%", "0%", "-1M", "0B", "half", 0.5])
def test_an_unclear_budget_is_refused(typed):
    (problem,) = validate(PruneConfig, {"parameters": typed})[1]
    assert problem.key == "parameters"


@pytest.mark.parametrize("typed", ["45%", " 45 %", "45.0%"])
def test_a_budget_may_be_a_share_of_the_source(typed):
    assert shapes(parameters=typed) == shapes(parameters=int(0.45 * parameter_count(LLAMA_8B)))


def test_a_wrong_budget_is_the_only_error(job, tmp_path, capsys):
    keys = {"student.path": None, "student.prune.parameters": "half", "out_dir": tmp_path}
    assert train.main(arguments(job, keys)) == 2
    assert re.fullmatch(r"error: student\.prune\.parameters=.*\n", capsys.readouterr().err)


def test_the_search_scores_all_of_its_tokens():
    scored = [token for ids, _ in last_tokens(calibration_documents(SAMPLES * 171, 171 * 96), 2048) for token in ids]
    assert 2048 <= len(scored) < 2048 + 24
    assert scored == (TOKENS.flatten().tolist() * 171)[-len(scored) :]


def test_the_shapes_meet_the_budget_in_different_ways():
    found = shapes(parameters="4B")
    assert len(set(found)) == len(found) >= 5
    assert all(3.6e9 <= parameter_count(shape) <= 4e9 for shape in found)
    assert all(shape.hidden_size % 128 == shape.ffn_hidden_size % 128 == 0 for shape in found)
    assert any((shape.hidden_size, shape.ffn_hidden_size) == (4096, 14336) for shape in found)
    assert any(shape.num_layers == 32 and shape.hidden_size < 4096 for shape in found)


def test_given_sizes_and_the_layout_hold():
    found = shapes(LLAMA_8B, lambda shape: shape.num_query_groups % 4 == 0, parameters="3B", num_layers=20)
    assert {shape.num_layers for shape in found} == {20}
    assert {shape.num_query_groups for shape in found} <= {4, 8}


def test_gpt_2_keeps_heads_that_fill_its_width(tmp_path):
    source = open_model(tiny_hf(tmp_path, "gpt2")).architecture
    found = shapes(source, parameters=parameter_count(source) // 2)
    assert {shape.hidden_size - shape.num_attention_heads * shape.kv_channels for shape in found} == {0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parameters": "20B"}, "is more than the .* that the source has. Lower"),
        ({"parameters": "4B", "num_layers": 2}, "the source has with the sizes that are given"),
        ({"parameters": "1M"}, "is less than the .* of the smallest cut"),
    ],
)
def test_a_budget_that_no_cut_meets(keys, message):
    with pytest.raises(UserError, match=message):
        shapes(**keys)


@pytest.mark.stack
def test_the_command_shows_the_candidates_and_takes_the_best(tmp_path, capsys):
    source, rows = tiny_hf(tmp_path / "source"), tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": [*row, 0]}) + "\n" for row in TOKENS.tolist()))
    assert main([str(source), str(tmp_path / "out"), "--parameters", "20k", "--data", str(rows), "--no-refit"]) == 0
    plan = json.loads((tmp_path / "out/pruning.json").read_text())
    best, shown = min(plan["candidates"], key=lambda each: each["kl"]), capsys.readouterr().err
    assert len(plan["candidates"]) > 2 and all(f"{each['kl']:.3f}" in shown for each in plan["candidates"])
    assert (
        18_000
        <= AutoModelForCausalLM.from_pretrained(tmp_path / "out").num_parameters()
        == best["sizes"]["parameters"]
        <= 20_000
    )
    ours, theirs = (hf_logits(path).log_softmax(-1) for path in (tmp_path / "out", source))
    assert F.kl_div(ours, theirs, reduction="batchmean", log_target=True) == pytest.approx(best["kl"], rel=1e-3)


@pytest.mark.stack
def test_a_run_searches_once_and_resumes_in_another_layout(tmp_path, capsys):
    job = tiny_job(tmp_path) | {
        "student.path": None,
        "student.prune.parameters": "20k",
        "cache_dir": tmp_path / "cache",
    }
    run_train(tmp_path / "run", job, {"dry_run": True})
    assert "will compare these shapes" in capsys.readouterr().out and not (tmp_path / "cache/pruning").exists()
    run = run_train(tmp_path / "run", job, {"trainer.max_steps": 2, "parallel.tp": 2})
    plan = json.loads((run / "pruning.json").read_text())
    assert all(each["sizes"]["num_query_groups"] == 2 for each in plan["candidates"])
    run_train(run, job, {"trainer.max_steps": 3})
    assert len(list((tmp_path / "cache/pruning").glob("*/plan.json"))) == 1
    assert AutoModelForCausalLM.from_pretrained(run / "hf").num_parameters() == plan["after"]["parameters"]
    size = f"{plan['after']['parameters'] / 1000:.3g}k"
    assert all(
        size in text
        for text in (capsys.readouterr().out, (run / "report.html").read_text(), (run / "hf/README.md").read_text())
    )
    assert "These shapes met the budget" in (run / "report.html").read_text()
