"""One row of the data makes the loss NaN."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_kd import record
from tests.training_runs import also_on_gpus, on_this_machine, rows, run_train

pytestmark = [pytest.mark.stack, pytest.mark.gpu]


def poisoned(model, folder, token):
    file = shutil.copytree(model, folder) / "model.safetensors"
    weights = load_file(file)
    weights["model.embed_tokens.weight"][token] = torch.nan
    save_file(weights, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    "layout", [{}, {"parallel.pp": 2, "trainer.devices": 4}, {"parallel.tp": 2, "parallel.sp": True}], ids=str
)
@also_on_gpus(4, pytest.mark.exhaustive)
def test_the_row_is_named_with_a_way_past_it(job, tmp_path, capsys, layout):
    lines = [json.dumps({"input_ids": [3 + row, 49 if row == 6 else 4, 5, 6]}) for row in range(12)]
    (tmp_path / "rows.jsonl").write_text("\n\n".join(lines))
    keys = job | layout | {"data.path": tmp_path / "rows.jsonl", "data.val_fraction": 0}
    keys["teacher.path"] = poisoned(job["teacher.path"], tmp_path / "teacher", 49)

    run_train(tmp_path / "run", keys, {"checkpoint.every_n_steps": 1}, status=1)
    said = capsys.readouterr().err
    assert re.findall(r"sequence \d+: (.*)", said) == [f"{tmp_path}/rows.jsonl, line 13"]
    assert "optim.lr" not in said

    key, value = re.search(r"add '(.*)=(.*?)'", said).groups()
    run = run_train(tmp_path / "run", keys, {key: value})
    assert sum(row["step_tokens"] for row in rows(run)) == 2 * 11 * 3  # two epochs without it


def test_a_validation_document_is_named_too(job, tmp_path, capsys):
    (tmp_path / "val.jsonl").write_text(
        "".join(f'{{"text": "{text}"}}\n' for text in ("a" * 30, "b" * 9 + "z" + "b" * 30))
    )
    teacher = poisoned(job["teacher.path"], tmp_path / "teacher", 29)  # z
    keys = {"teacher.path": teacher, "data.val_path": tmp_path / "val.jsonl", "data.val_fraction": 0}
    run_train(tmp_path / "run", job, keys, status=1)
    assert re.findall(r"sequence \d+: (.*)", capsys.readouterr().err) == [f"{tmp_path}/val.jsonl, line 2"]


def test_a_sequence_that_does_not_exist_cannot_be_skipped(job, tmp_path, capsys):
    run_train(tmp_path / "run", job, {"data.skip_sequences": "[40]"}, status=2)
    assert "end at 39" in capsys.readouterr().err


def test_recording_names_the_row_and_training_must_skip_it_too(job, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"input_ids": [3, {token}, 5]}}\n' for token in (4, 49, 6, 7)))
    keys = job | {"data.path": tmp_path / "rows.jsonl", "data.val_fraction": 0, "pairs": None}
    keys |= {
        "teacher.path": poisoned(job["teacher.path"], tmp_path / "teacher", 49),
        "teacher.logits": tmp_path / "logits",
    }
    assert record.main(on_this_machine(keys)) == 1
    assert f"sequence 1: {tmp_path}/rows.jsonl, line 2" in capsys.readouterr().err
    skip = {"data.skip_sequences": "[1]"}
    assert record.main(on_this_machine(keys, skip)) == 0
    run_train(tmp_path / "run", keys, status=2)
    assert "recorded without sequence 1" in capsys.readouterr().err
    assert [row["step_tokens"] for row in rows(run_train(tmp_path / "run", keys, skip))] == [6] * 6
