"""Models that transformers 5 saved come in, and our exports open in both 4.57 and 5."""

import json
import re
import shutil

import pytest
import torch

from nemo_kd import prune
from nemo_kd.architecture.families import FAMILIES as OUR_FAMILIES
from nemo_kd.architecture.families.family import read_architecture, unknown_keys
from nemo_kd.architecture.settings import Settings
from nemo_kd.checkpoints import open_model
from nemo_kd.data import load_tokenizer
from tests.checkpoints.helpers import assert_same, run_convert
from tests.checkpoints.in_transformers import CLASSES, TOKENS, observe
from tests.environments import needs_both, run_in
from tests.pruning.helpers import our_logits, sample
from tests.tiny import FAMILIES
from tests.training_runs import rows, run_train

pytestmark = [needs_both, pytest.mark.stack]

CUTS = {
    "layers": "--num-layers 3",
    "width": "--hidden-size 22",  # which 4 heads don't divide
    "neurons": "--ffn-hidden-size 21",
    "heads": "--num-attention-heads 2",
    "groups": "--num-query-groups 1",
}
PRUNED = {f"{family}-{axis}": flags for family in list(FAMILIES)[:5] for axis, flags in CUTS.items()}
PRUNED |= {f"gpt2-{axis}": CUTS[axis] for axis in ("layers", "neurons")}
PRUNED |= {"gpt2-width_and_heads": "--hidden-size 24 --num-attention-heads 3"}
SAVED = [*FAMILIES, "fused_mixtral", "fused_qwen3_moe", *CLASSES]
FROM_4 = ["large_llama", "large_qwen2", "digits_apart", "no_bos", "sentencepiece", "negative_ids"]


def in_transformers(release, action, folder):
    run_in(release, "tests.checkpoints.in_transformers", action, folder)
    return torch.load(folder / f"seen_by_{release}.pt")


def assert_loads_in_silence(seen):
    assert "error" not in seen, seen["error"]
    missing_kernels = "fast path|mamba_ssm|causal_conv1d"  # said of every Mamba model, on any machine without them
    phis_factor = "Please set the `factor` field"  # which 4.57 refuses in Phi's LongRoPE
    assert [text for text in seen["warnings"] if not re.search(f"{missing_kernels}|{phis_factor}", text)] == []


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of the models that 5 saved, and what it computes with each."""
    folder = tmp_path_factory.mktemp("saved")
    return folder, in_transformers(5, "save", folder)


@pytest.fixture(scope="module")
def exports(saved, tmp_path_factory):
    """What 4.57 makes of the sources that it saved, the folder of all exports, and what each release makes of it."""
    folder, old = tmp_path_factory.mktemp("exports"), tmp_path_factory.mktemp("old")
    originals = in_transformers(4, "save_older", old)
    for source in [*(saved[0] / name for name in SAVED), *(old / name for name in FROM_4)]:
        assert run_convert(source, folder / source.name, "--to", "hf") == 0
    return originals, folder, [in_transformers(release, "load", folder) for release in (4, 5)]


@pytest.fixture(scope="module")
def pruned(saved, tmp_path_factory):
    """The folder of the pruned models, and what each release makes of it."""
    folder = tmp_path_factory.mktemp("pruned")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in TOKENS.tolist()))
    for name, flags in PRUNED.items():
        paths = [str(saved[0] / name.split("-")[0]), str(folder / name), "--data", str(folder / "rows.jsonl")]
        assert prune.main([*paths, "--seq-length", "16", *flags.split()]) == 0
    return folder, [in_transformers(release, "load", folder) for release in (4, 5)]


@pytest.mark.parametrize("name", SAVED)
def test_a_model_that_5_saved_is_exported_with_its_logits(saved, exports, name):
    for seen in exports[2]:
        assert_loads_in_silence(seen[name])
        torch.testing.assert_close(seen[name]["logits"], saved[1][name]["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CLASSES)
def test_a_tokenizer_that_5_saved_gives_the_same_ids_here_and_in_the_export(saved, exports, name):
    expected = saved[1][name]["tokenizer"]
    assert observe(load_tokenizer(open_model(saved[0] / name).tokenizer_dir)) == expected
    assert [seen[name]["tokenizer"] for seen in exports[2]] == [expected] * 2


@pytest.mark.parametrize("name", FROM_4)
def test_the_export_of_an_older_model_gives_the_ids_of_training_in_both(exports, name):
    expected = exports[0][name]["tokenizer"]
    for seen in exports[2]:
        assert_loads_in_silence(seen[name])
        assert seen[name]["tokenizer"] == expected
        torch.testing.assert_close(seen[name]["logits"], exports[0][name]["logits"], atol=1e-4, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PRUNED)
def test_a_pruned_model_loads_in_both_with_equal_logits(pruned, name):
    expected = our_logits(open_model(pruned[0] / name), [sample(row) for row in TOKENS.tolist()])
    for seen in pruned[1]:
        assert_loads_in_silence(seen[name])
        torch.testing.assert_close(seen[name]["logits"].flatten(0, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fused_experts_are_the_same_model(saved, family):
    assert_same(open_model(saved[0] / f"fused_{family}"), open_model(saved[0] / family))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_that_5_writes_is_known(saved, family):
    config = Settings(json.loads((saved[0] / family / "config.json").read_text()), family)
    read_architecture(OUR_FAMILIES[family], config)
    assert unknown_keys(config) == []


def loss_of(logits):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()).item()


@pytest.fixture(scope="module")
def trained(saved, tmp_path_factory):
    """Each family distilled into a copy of itself, narrowed if it can be, and what 5 makes of the exports."""
    folder = tmp_path_factory.mktemp("trained")
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row, "labels": row}) + "\n" for row in TOKENS.tolist()))
    keys = {"data.path": data, "data.val_path": data, "data.seq_length": 16, "data.global_batch_size": 2}
    keys |= {"trainer.max_steps": 1, "trainer.precision": "fp32", "balancer.alpha": 0.5, "log.tensorboard": False}
    for family in FAMILIES:
        width = 22 if f"{family}-width" in PRUNED else None
        paths = {"teacher.path": saved[0] / family, "student.path": saved[0] / family}
        run = run_train(folder / "runs" / family, keys, paths, {"student.prune.hidden_size": width, "optim.lr": 0.01})
        shutil.copytree(run / "hf", folder / family)
    return folder / "runs", in_transformers(5, "load", folder)


@pytest.mark.stack
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_5_saved_trains_and_5_computes_the_runs_losses(saved, trained, family):
    last, exported = rows(trained[0] / family, "val")[-1], trained[1][family]
    assert_loads_in_silence(exported)
    assert last["val_teacher_lm"] == pytest.approx(loss_of(saved[1][family]["logits"]), abs=1e-4)
    assert last["val_lm"] == pytest.approx(loss_of(exported["logits"]), abs=1e-4)
    assert last["val_lm"] != pytest.approx(last["val_teacher_lm"], abs=1e-3)
