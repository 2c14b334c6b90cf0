"""Quantization-aware distillation, and checkpoints that carry ModelOpt's state."""

import shutil

import pytest
import transformers
from torch.nn.functional import cross_entropy

from nemo_kd import convert
from nemo_kd.checkpoints import open_model, write_nemo
from nemo_kd.runs.folder import RunFolder
from tests.checkpoints.helpers import TOKENS, assert_same, hf_logits
from tests.ranks import run_ranks
from tests.tiny import tiny_hf
from tests.training_runs import assert_same_run, rows, run_train

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def itself(job, tmp_path_factory):
    """A model that teaches its own quantized copy, and is wide enough for blocks of 128 at TP=2."""
    folder = tmp_path_factory.mktemp("quantized")
    sizes = {"num_hidden_layers": 2, "head_dim": 64, "intermediate_size": 256}
    model = tiny_hf(folder / "model", "qwen2", **sizes)
    (folder / "rows.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in TOKENS.tolist()))
    data = {"data.path": folder / "rows.jsonl", "data.val_path": folder / "rows.jsonl", "data.val_fraction": 0}
    return job | data | {"teacher.path": model, "student.path": model, "pairs": None, "optim.lr": 1e-4}


def _through_modelopt(store, folder, config=None):
    """The loss of a Hugging Face model: with the quantizers that it was saved with, or freshly calibrated ones."""
    import modelopt.torch.opt as mto
    import modelopt.torch.quantization as mtq

    mto.enable_huggingface_checkpointing()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if config:
        mtq.quantize(model, getattr(mtq, config), lambda model: model(TOKENS))
    return cross_entropy(model(TOKENS).logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()).item()


@pytest.mark.parametrize(
    ("name", "layout"),
    [("int8", {"parallel.pp": 2}), ("int4", {"parallel.tp": 2}), ("fp8", {}), ("int4_awq", {})],
)
def test_the_export_keeps_the_quantizers(itself, tmp_path, name, layout):
    run = run_train(tmp_path / "run", itself, layout, {"student.quantize": name, "trainer.max_steps": 2})
    before, after = rows(run, "val")
    assert before["val_kd_logits"] > 1e-4
    (exported,) = run_ranks(_through_modelopt, 1, run / "hf", join=False)
    plain = cross_entropy(hf_logits(run / "hf", strict=False)[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()).item()
    assert abs(exported - after["val_lm"]) < 0.05 * abs(plain - after["val_lm"])
    if name == "int4":
        fresh = run_ranks(_through_modelopt, 1, itself["student.path"], "INT4_BLOCKWISE_WEIGHT_ONLY_CFG", join=False)
        assert before["val_lm"] == pytest.approx(fresh[0], abs=1e-4)


@pytest.fixture(scope="module")
def int4(itself, tmp_path_factory):
    keys = {"student.quantize": "int4", "checkpoint.keep_every": 3}
    return run_train(tmp_path_factory.mktemp("int4") / "run", itself, keys)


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
    assert (run / "hf/modelopt_state.pth").is_file()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"student.quantize": "int5"}, "int5 is unknown"),
        ({"student.quantize": "int8", "parallel.pp": 2, "parallel.vpp": 2}, "parallel.vpp"),
        ({"student.quantize": "int4", "parallel.tp": 2}, "blocks of 128"),
        ({"teacher.real_quant_cfg": "fp8_real_quant"}, "needs Transformer Engine"),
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
    from nemo_kd.modeling.nemo_config import nemo_config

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


def test_a_teacher_that_modelopt_saved(itself, tmp_path, capsys):
    write_nemo(open_model(itself["teacher.path"]), tmp_path / "plain")
    (folder := tmp_path / "saved").mkdir()
    loss, _ = run_ranks(_save_as_megatron_lm_does, 2, tmp_path / "plain", folder)
    sizes = "num_layers: 2\nhidden_size: 32\nffn_hidden_size: 256\nnum_attention_heads: 4"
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

    from nemo_kd.modeling.nemo_config import nemo_config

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
