"""Students that a run makes itself: from random weights, hybrid Mamba stacks among them, or by a cut."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_kd import convert
from nemo_kd.checkpoints import open_model
from nemo_kd.runs.folder import RunFolder
from tests.checkpoints.helpers import assert_same
from tests.tiny import tiny_hf
from tests.training_runs import assert_same_run, rows, run_train

pytestmark = pytest.mark.stack
MAMBA = {"mamba_state_dim": 8, "mamba_head_dim": 8, "mamba_num_groups": 2, "hidden_size": 32}


def architecture(**settings):
    return {"student.path": None} | {f"student.architecture.{name}": value for name, value in settings.items()}


def test_a_llama_teaches_a_hybrid_at_pp2_as_on_one_rank(job, tmp_path):
    keys = architecture(hybrid_override_pattern="M*-M", **MAMBA) | {"checkpoint.keep_every": 3}
    one, two = (run_train(tmp_path / f"pp{pp}", job, keys, {"parallel.pp": pp}) for pp in (1, 2))
    assert_same_run(two, one, tolerance=1e-4)
    assert rows(one, "val")[1]["val_kd_hidden"] < rows(one, "val")[0]["val_kd_hidden"]

    RunFolder(two).checkpoint(6).rename(tmp_path / "last")
    assert_same_run(run_train(two, job, keys, {"parallel.tp": 2}), one, tolerance=1e-4)
    assert convert.main([str(one), str(tmp_path / "ranks"), "--tp", "2", "--pp", "2"]) == 0
    assert_same(open_model(tmp_path / "ranks"), open_model(one))


def test_ratios_choose_the_pattern(job, tmp_path):
    keys = architecture(num_layers=4, hybrid_attention_ratio=0.25, hybrid_mlp_ratio=0.25, **MAMBA)
    run = run_train(tmp_path / "run", job, keys, {"trainer.max_steps": 1})
    assert sorted(open_model(run).architecture.hybrid_override_pattern) == sorted("MM*-")


def test_a_file_describes_the_student_and_the_teacher_gives_the_rest(job, tmp_path):
    file = tmp_path / "model_config.yaml"
    file.write_text("num_layers: 1\nhidden_size: 16\nffn_hidden_size: 24\nnum_attention_heads: 2\n")
    run = run_train(tmp_path / "run", job, {"student.path": None, "student.architecture_file": file})
    student = open_model(run / "hf").architecture
    assert (student.num_layers, student.kv_channels, student.activation, student.vocab_size) == (1, 8, "silu", 50)
    assert rows(run, "val")[0]["val_lm"] == pytest.approx(3.912, abs=0.05)  # uniform


def test_a_misspelt_setting(job, tmp_path, capsys):
    run_train(tmp_path / "run", job, architecture(num_layer=2, hidden_size="wide"), status=2)
    message = capsys.readouterr().err
    assert "Did you mean num_layers?" in message and "hidden_size=wide" in message


def test_the_scan_equals_the_recurrence_across_chunks():
    from nemo_kd.portable.layers import chunked_scan

    torch.manual_seed(0)
    x, decay = torch.randn(2, 11, 2, 3, 4).double(), -3 * torch.rand(2, 11, 2, 3).double()
    into, out_of = torch.randn(2, 2, 11, 2, 5).double()
    inputs = [tensor.requires_grad_() for tensor in (x, decay, into, out_of)]
    state, steps = 0, []
    for at in range(11):
        state = decay[:, at, ..., None, None].exp() * state + x[:, at, ..., None] * into[:, at, :, None, None]
        steps.append((state * out_of[:, at, :, None, None]).sum(-1))
    ours, plain = chunked_scan(*inputs, chunk_size=4)[0], torch.stack(steps, 1)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (ours, plain)))


def test_a_student_cut_in_depth_keeps_each_layers_kind_through_a_resume(job, tmp_path):
    source = tiny_hf(tmp_path / "teacher", "gemma3_text", layer_types=["full_attention"] + ["sliding_attention"] * 3)
    weights = load_file(source / "model.safetensors")
    for name in ("post_attention_layernorm", "post_feedforward_layernorm"):
        weights[f"model.layers.0.{name}.weight"].fill_(-1)  # the only full layer now adds nothing
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    keys = {"teacher.path": source, "student.path": None, "student.prune.num_layers": 3, "pairs": None}
    for steps in (1, 2):
        run = run_train(tmp_path / "run", job, keys, {"trainer.max_steps": steps})
    assert rows(run, "val")[0]["val_kd_logits"] < 1e-6
    assert transformers.AutoConfig.from_pretrained(run / "hf").layer_types == ["sliding_attention"] * 3
