"""`teacher.real_quant_cfg`. The matrix holds the loss to float64 on the same rounded weights."""

import json
import pickle
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from nemo_kd import convert, evaluate
from nemo_kd.backends import open_for
from nemo_kd.backends.transformers.running import TransformersModel
from nemo_kd.config.teachers import TeacherConfig
from nemo_kd.jobs.train import supervise
from nemo_kd.verification.cases import BLOCKS, FP8, WIDE, Case
from nemo_kd.verification.check import arguments_for, planned, train_quietly, write_inputs
from nemo_kd.verification.reference import round_to_fp8
from tests.generation.helpers import alone, answers_in, greedy, load, run_generate, write_rows
from tests.ranks import run_ranks
from tests.tiny import tiny_hf
from tests.training_runs import also_on_gpus

pytestmark = pytest.mark.stack


class Weigh(pl.Callback):
    """After a step, all that the teacher's layers keep, but for their norms."""

    def on_train_batch_end(self, trainer, *_):
        model = trainer.datamodule.teacher.model
        layers = model._model.module.model.layers if hasattr(model, "_model") else model.module(0).decoder.layers
        kept = [each for part in layers.modules() for each in (*vars(part).values(), *part._parameters.values())]
        size = sum(each.untyped_storage().nbytes() for each in kept if torch.is_tensor(each) and each.ndim > 1)
        Path(trainer.default_root_dir).with_name("bytes").write_text(str(size))


@also_on_gpus()
@pytest.mark.parametrize(
    "keys", [BLOCKS, pytest.param(f"{FP8} teacher.backend=transformers", marks=pytest.mark.exhaustive)]
)
def test_the_linear_weights_take_half_of_their_size_in_bf16(tmp_path, keys, device):
    write_inputs(case := Case("weighed", 1, keys, teacher=WIDE | {"hidden_size": 128}, bf16=True), tmp_path)
    plan = planned(arguments_for(case, tmp_path, ["log.samples=0", "on_policy.max_new_tokens=256"]), 1)
    train_quietly(plan, 1, partial(supervise, callbacks=pickle.dumps([Weigh()])))
    in_bf16 = sum(
        2 * weight.numel() for name, weight in load(tmp_path / "teacher").named_parameters() if "_proj" in name
    )
    assert 0.5 < int((tmp_path / "bytes").read_text()) / in_bf16 < 0.501


@pytest.mark.parametrize("backend", ["megatron", pytest.param("transformers", marks=pytest.mark.exhaustive)])
def test_generate_answers_with_the_rounded_weights(job, tmp_path, backend):
    prompts, keys = (
        [[3, 4 + number, 9] for number in range(8)],
        {"real_quant_cfg": "fp8_real_quant", "backend": backend},
    )
    data, given = (
        write_rows(tmp_path / "in.jsonl", alone(prompts)),
        {f"teacher.{key}": each for key, each in keys.items()},
    )
    found = answers_in(
        run_generate(
            job["teacher.path"], data, tmp_path / "out.jsonl", "--temperature=0", "--max-new-tokens=12", keys=given
        )
    )
    plain, rounded = load(job["teacher.path"]), load(job["teacher.path"])
    round_to_fp8(rounded, TeacherConfig(**keys))
    assert [greedy(plain, each, 12) for each in prompts] != found == [greedy(rounded, each, 12) for each in prompts]


@pytest.mark.exhaustive
def test_every_format_gives_the_same_teacher_and_the_student_is_not_rounded(job, tmp_path, capsys):
    model, found = str(job["teacher.path"]), []
    for kind in ("hf", "nemo", "megatron"):
        assert convert.main([model, str(tmp_path / kind), "--to", kind]) == 0
        capsys.readouterr()
        assert (
            evaluate.main([model, "--teacher", str(tmp_path / kind), "--data", str(job["data.path"]), BLOCKS, "--json"])
            == 0
        )
        found.append(json.loads(capsys.readouterr().out)["kl"])
    assert 1e-4 < found[0] < 0.05 and found == pytest.approx([found[0]] * 3, rel=1e-4)


def logits_in_fp8(folder, ids):
    arch = open_for("transformers", str(folder)).architecture
    model = TransformersModel.load(arch, folder, torch.float32, fp8="fp8_real_quant")
    return model.head(model.final_states(ids), model.weight()).logits().detach().cpu()


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "mamba", "deepseek_v3"])
def test_a_matrix_is_found_however_a_family_stores_it(tmp_path, family):
    ids, rounded = torch.arange(3, 19)[None], load(tiny_hf(tmp_path, family))
    round_to_fp8(rounded, TeacherConfig(real_quant_cfg="fp8_real_quant", backend="transformers"))
    (found,) = run_ranks(logits_in_fp8, 1, tmp_path, ids)
    torch.testing.assert_close(found, rounded(ids).logits[0], atol=1e-4, rtol=1e-4)
