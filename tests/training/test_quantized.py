"""Quantization-aware distillation, and checkpoints that carry ModelOpt's state."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from nemo_kd import convert
from nemo_kd.checkpoints import open_model, write_nemo
from nemo_kd.export.compressed import PackedStudent
from nemo_kd.export.scheme import PROJ, row_factors
from nemo_kd.runs.folder import RunFolder
from tests.checkpoints.helpers import TOKENS, assert_same, hf_logits, packed_logits, small_architecture
from tests.permissions import modes, umask
from tests.ranks import run_ranks
from tests.tiny import tiny_hf
from tests.training_runs import assert_same_run, rows, run_train

pytestmark = pytest.mark.stack


# Wide enough for blocks of 128 at TP=2. They don't divide the hidden size.
SIZES = {"num_hidden_layers": 2, "hidden_size": 192, "head_dim": 64, "intermediate_size": 256}
SHORT = {"trainer.max_steps": 2, "student.calibration_sequences": 2}


def _teaching_itself(folder, family, **sizes):
    model = tiny_hf(folder, family, **SIZES | sizes)
    return {"teacher.path": model, "student.path": model}


@pytest.fixture(scope="module")
def itself(job, tmp_path_factory):
    """A model that teaches its own quantized copy."""
    folder = tmp_path_factory.mktemp("quantized")
    (folder / "rows.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in TOKENS.tolist()))
    data = {"data.path": folder / "rows.jsonl", "data.val_path": folder / "rows.jsonl", "data.val_fraction": 0}
    keys = {"pairs": None, "optim.lr": 1e-4}
    models = _teaching_itself(folder / "model", "qwen2")
    # transformers loads these with a warning, and refuses to save them.
    (folder / "model/generation_config.json").write_text('{"temperature": 0.6, "pad_token_id": -1}')
    return job | data | keys | models


def _freshly_quantized_logits(store, folder):
    import modelopt.torch.quantization as mtq

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    mtq.quantize(model, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, lambda model: model(TOKENS))
    return model(TOKENS).logits.tolist()


def _loss(logits):
    return cross_entropy(logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()).item()


def _check_exports(run):
    """Of a student whose inputs are not rounded."""
    logits = hf_logits(run / "hf")
    assert _loss(logits) == pytest.approx(rows(run, "val")[-1]["val_lm"], rel=1e-5)
    torch.testing.assert_close(packed_logits(run / "hf_quantized"), logits, atol=2e-3, rtol=0)


def test_a_run_starts_from_the_model_that_modelopt_makes(itself, int4):
    (fresh,) = run_ranks(_freshly_quantized_logits, 1, itself["student.path"], join=False)
    before = rows(int4, "val")[0]
    assert before["val_kd_logits"] > 1e-4 and before["val_lm"] == pytest.approx(_loss(torch.tensor(fresh)), abs=1e-4)


def test_int8_has_a_scale_for_each_token_in_a_pipeline_too(itself, tmp_path):
    keys = itself | _teaching_itself(tmp_path / "model", "qwen2", tie_word_embeddings=True)
    run = run_train(tmp_path / "run", keys, SHORT, {"student.quantize": "int8", "parallel.pp": 2})
    config = json.loads((run / "hf_quantized/config.json").read_text())["quantization_config"]
    inputs = config["config_groups"]["group_0"]["input_activations"]
    assert (inputs["strategy"], inputs["dynamic"]) == ("token", True)
    assert _loss(packed_logits(run / "hf_quantized")) == pytest.approx(rows(run, "val")[-1]["val_lm"], rel=1e-2)
    assert "vLLM" not in (run / "hf_quantized/README.md").read_text()


def test_the_card_names_the_vllm_that_takes_uneven_widths(int4):
    assert "use release 0.24.0 or later" in (int4 / "hf_quantized/README.md").read_text()
    assert transformers.GenerationConfig.from_pretrained(int4 / "hf_quantized").pad_token_id != -1


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("int4_awq", {"family": "nemotron", "hidden_act": "gelu"}),
        ("int4", {"family": "llama", "hidden_size": 200, "intermediate_size": 131}),
    ],
)
def test_layers_that_cant_be_packed_keep_their_rounded_weights(itself, tmp_path, capsys, name, model):
    keys = itself | _teaching_itself(tmp_path / "model", **model)
    run = run_train(tmp_path / "run", keys, SHORT, {"student.quantize": name})
    before, _, after = capsys.readouterr().err.partition("Starting 1 rank")
    assert "linear_fc2 won't be packed" in before and "weights of down_proj can't be packed" in after
    assert "`down_proj` are rounded too" in (run / "hf_quantized/README.md").read_text()
    _check_exports(run)


@pytest.fixture(scope="module")
def int4(itself, tmp_path_factory):
    keys = {"student.quantize": "int4", "checkpoint.keep_every": 3}
    with umask(0o027):
        return run_train(tmp_path_factory.mktemp("int4") / "run", itself, keys)


def test_the_files_follow_the_umask(int4):
    assert modes(int4 / "hf") == modes(int4 / "hf_quantized") == {0o640, 0o750}


def test_a_lost_or_damaged_packed_export_is_made_again(itself, int4, tmp_path):
    run, weights = shutil.copytree(int4, tmp_path / "run"), "hf_quantized/model.safetensors"
    (run / "hf/notes.txt").touch()
    for harm in (lambda: shutil.rmtree(run / "hf_quantized"), lambda: (run / weights).write_bytes(b"")):
        harm()
        run_train(run, itself, {"student.quantize": "int4"})
        assert (run / weights).read_bytes() == (int4 / weights).read_bytes()
    assert (run / "damaged_hf_quantized").is_dir() and (run / "hf/notes.txt").exists()


@pytest.mark.container
def test_another_type_changes_the_scales_and_not_the_rounding(itself, int4, tmp_path):
    run = run_train(
        shutil.copytree(int4, tmp_path / "run"), itself, {"student.quantize": "int4", "export.dtype": "bf16"}
    )
    before, after = (load_file(each / "hf_quantized/model.safetensors") for each in (int4, run))
    expected = {key: tensor.bfloat16() if tensor.is_floating_point() else tensor for key, tensor in before.items()}
    torch.testing.assert_close(after, expected, atol=0, rtol=0)
    assert _loss(packed_logits(run / "hf_quantized")) == pytest.approx(rows(run, "val")[-1]["val_lm"], rel=0.01)


def test_a_large_student_is_packed_into_several_files(int4, tmp_path):
    PackedStudent(open_model(int4), torch.float32).write(tmp_path, shard_bytes=100_000)
    assert len(list(tmp_path.glob("model-0000?-of-0000?.safetensors"))) > 2
    assert torch.equal(packed_logits(tmp_path), packed_logits(int4 / "hf_quantized"))


def test_without_the_library_a_run_says_so_first_and_packs_later(itself, int4, tmp_path, capsys, monkeypatch):
    run, keys = shutil.copytree(int4, tmp_path / "run"), {"student.quantize": "int4", "trainer.max_steps": 7}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "compressed_tensors", None)  # Python's own way to mark a package as absent
        run_train(run, itself, keys)
    assert "uv pip install" in capsys.readouterr().err.partition("Starting 1 rank")[0]
    assert not (run / "hf_quantized").exists()  # that of step 6 would pass for step 7's
    _check_exports(run_train(run, itself, keys))


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("w4a8_awq_beta", {}, "will write no hf_quantized/"),
        ("nvfp4_mlp_only", {}, "will write no hf_quantized/"),
        ("int4", {"hidden_size": 200}, "may not in vLLM: the shape leaves blocks of 1 × 8 "),
        ("int4_awq", {}, None),
    ],
)
def test_a_dry_run_says_what_servers_wont_get(itself, tmp_path, capsys, name, sizes, message):
    models = _teaching_itself(tmp_path / "model", "qwen2", **sizes)
    run_train(tmp_path / "run", itself, models, {"student.quantize": name, "dry_run": True})
    printed = capsys.readouterr().err
    assert message in printed if message else "hf_quantized" not in printed


@pytest.mark.container
@pytest.mark.parametrize(("layout", "tolerance"), [({}, 0), ({"parallel.tp": 2, "parallel.pp": 2}, 1e-4)])
def test_a_quantized_run_resumes(itself, int4, tmp_path, layout, tolerance):
    run = shutil.copytree(int4, tmp_path / "run")
    shutil.rmtree(RunFolder(run).checkpoint(6))
    assert_same_run(run_train(run, itself, layout, {"student.quantize": "int4"}), int4, tolerance)


def test_quantizers_are_restored_in_a_teacher_and_in_a_student(itself, int4, tmp_path):
    keys = {"teacher.path": int4, "student.path": int4, "trainer.max_steps": 1}
    run = run_train(tmp_path / "run", itself, keys)
    before, last = rows(run, "val")[0], rows(int4, "val")[-1]
    assert (before["val_lm"], before["val_teacher_lm"]) == pytest.approx((last["val_lm"],) * 2, abs=1e-5)
    _check_exports(run)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"student.quantize": "int5"}, "int5 is unknown"),
        ({"student.quantize": "int8", "parallel.pp": 2, "parallel.vpp": 2}, "parallel.vpp"),
        ({"student.quantize": "int4", "parallel.tp": 2}, "blocks of 128"),
    ],
)
def test_refusals(job, tmp_path, capsys, keys, message):
    run_train(tmp_path / "run", job, keys, status=2)
    assert message in capsys.readouterr().err


def _save_as_megatron_lm_does(source, folder):
    """At TP=2, by ModelOpt's own code. Returns the quantized model's loss."""
    import modelopt.torch.opt as mto
    import modelopt.torch.quantization as mtq
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel

    from nemo_kd.modeling.layers import local_layer_spec
    from nemo_kd.modeling.spec import nemo_config

    parallel_state.initialize_model_parallel(2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    layout = {"tensor_model_parallel_size": 2, "parallel_output": False, "transformer_layer_spec": local_layer_spec}
    model = nemo_config(open_model(source).architecture, **layout).configure_model(None).cuda()
    loaded = dist_checkpointing.load(model.sharded_state_dict("module."), str(source / "weights"))
    model.load_state_dict({key.removeprefix("module."): value for key, value in loaded.items()}, strict=False)
    mtq.quantize(model, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, lambda model: model(TOKENS.cuda(), None, None))
    dist_checkpointing.save({"model": model.sharded_state_dict()}, str(folder))
    mto.plugins.save_sharded_modelopt_state([model], folder)
    return cross_entropy(model(TOKENS.cuda(), None, None)[:, :-1].flatten(0, 1).cpu(), TOKENS[:, 1:].flatten()).item()


def test_heads_with_factors_of_their_own_cant_pass_them_to_shared_values():
    """As release 0.1.0 calibrated them. Such a layer then stays unpacked."""
    arch = small_architecture(kv_channels=1)
    assert row_factors(arch, PROJ, torch.tensor([2.0, 2, 3, 3])).tolist() == [1, 1, 1, 2, 1, 1, 1, 3]
    assert row_factors(arch, PROJ, torch.tensor([2.0, 2, 3, 4])) is None


def test_a_teacher_that_modelopt_saved(itself, tmp_path, capsys):
    write_nemo(open_model(itself["teacher.path"]), tmp_path / "plain")
    (folder := tmp_path / "saved").mkdir()
    loss, _ = run_ranks(_save_as_megatron_lm_does, 2, tmp_path / "plain", folder)
    sizes = "num_layers: 2\nhidden_size: 192\nffn_hidden_size: 256\nnum_attention_heads: 4"
    sizes += "\nlayernorm_epsilon: 1.0e-6\nactivation: swiglu\nrotary_base: 10000"
    (folder / "model_config.yaml").write_text(sizes)

    keys = {"teacher.path": folder, "trainer.max_steps": 1}
    before = rows(run_train(tmp_path / "run", itself, keys, {"parallel.tp": 2}), "val")[0]
    assert before["val_teacher_lm"] == pytest.approx(loss, abs=1e-5) != before["val_lm"]
    run_train(tmp_path / "other", itself, keys, status=2)
    assert "loads only at parallel.tp=2" in capsys.readouterr().err


def _save_in_kd_loss_mode(folder):
    """As stock NeMo's distillation leaves it, with a projection and the mode."""
    import modelopt.torch.distill as mtd
    import modelopt.torch.opt as mto
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from nemo.collections.llm.modelopt.distill.loss import HiddenStateCosineLoss

    from nemo_kd.modeling.spec import nemo_config

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    source = open_model(folder)
    student, teacher = (nemo_config(source.architecture) for _ in range(2))
    teacher.hidden_size = 64
    model = student.configure_model(None)
    model.load_state_dict(dict(source.tensors), strict=False)
    criterion = {("decoder.final_layernorm",) * 2: HiddenStateCosineLoss(student, _projection(student, teacher))}
    mtd.convert(model, [("kd_loss", {"teacher_model": (teacher.configure_model, [None], {}), "criterion": criterion})])
    shutil.rmtree(folder / "weights")
    (folder / "weights").mkdir()
    with model.hide_teacher_model():
        dist_checkpointing.save(model.sharded_state_dict("module."), str(folder / "weights"))
        mto.plugins.save_sharded_modelopt_state([model], folder / "weights")


def _projection(student, teacher):
    from nemo.collections.llm.modelopt.distill.loss import ProjectionLayer

    return ProjectionLayer(student, teacher)


def test_a_checkpoint_in_kd_loss_mode_is_its_plain_student(job, finished, tmp_path):
    write_nemo(open_model(job["student.path"]), tmp_path / "kd")
    run_ranks(_save_in_kd_loss_mode, 1, tmp_path / "kd")
    assert b"_loss_modules" in (tmp_path / "kd/weights/.metadata").read_bytes()
    assert convert.main([str(tmp_path / "kd"), str(tmp_path / "hf"), "--to", "hf"]) == 0
    assert_same(open_model(tmp_path / "hf"), open_model(job["student.path"]))
    run = run_train(tmp_path / "run", job, {"student.path": tmp_path / "kd", "trainer.max_steps": 1})
    assert rows(run, "val")[0] == rows(finished, "val")[0]
