"""`samples.jsonl` through resumes and crashes, and what the terminal, TensorBoard and Weights & Biases get."""

import contextlib
import json
import pickle
import sys
from html.parser import HTMLParser
from unittest.mock import MagicMock

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html

from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError
from nemo_kd.files.privacy import EVERYONE
from nemo_kd.runs.console import Console, Phase
from nemo_kd.runs.folder import RunFolder
from nemo_kd.runs.metrics import Metrics
from nemo_kd.runs.samples import SampleAnswers

ANSWERS = {"answer_length": 12.5, "truncated_share": 0.25}


def begin(path, step=0, **log):
    folder = RunFolder(path)
    path.mkdir(exist_ok=True)
    folder.forget_metrics_after(step)
    config = RunConfig.model_validate({"log": {"tensorboard": False} | log})
    return contextlib.closing(Metrics(folder, config, step, EVERYONE))


def validate(path, steps, resumed=0):
    with begin(path, resumed) as metrics:
        return [
            metrics.write_samples(
                step, [SampleAnswers(prompt, "é\u2028\n", f"{prompt}{step}", True) for prompt in "ab"]
            )
            for step in steps
        ]


def stored(path):
    return (path / "samples.jsonl").read_bytes()


def test_each_prompt_gets_a_row_at_once(tmp_path):
    with begin(tmp_path) as metrics:
        assert metrics.write_samples(0, []) == [] and not (tmp_path / "samples.jsonl").exists()
        metrics.write_samples(3, [SampleAnswers("p", None, "s", student_truncated=True)])
        assert json.loads(stored(tmp_path)) == {
            "version": 1,
            "step": 3,
            "prompt": "p",
            "teacher": None,
            "student": "s",
            "teacher_truncated": False,
            "student_truncated": True,
        }


@pytest.mark.parametrize("tail", [b"", b'{"version": 1, "st', b"\0\0\0", b'\xff\n[]\n{"version": 1, "step": 1}\n'])
@pytest.mark.parametrize(("resumed", "steps"), [(0, [0, 2, 4]), (2, [4]), (3, [4])])
def test_a_resumed_run_stores_and_shows_what_an_unbroken_one_does(tmp_path, tail, resumed, steps):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    shown = validate(whole, [0, 2, 4])
    validate(broken, [0, 2, 4])
    (broken / "samples.jsonl").write_bytes(stored(broken) + tail)
    assert validate(broken, steps, resumed)[-1] == shown[-1]
    assert stored(broken) == stored(whole)


def test_before_is_the_earliest_answer_to_the_same_prompt(tmp_path):
    with begin(tmp_path, 5) as metrics:  # as in a folder of a release that stored no samples
        first = metrics.write_samples(6, [SampleAnswers("a", None, "a6", student_truncated=True)] * 2)
        metrics.write_samples(7, [SampleAnswers("a", None, "a7")])
        new, old = metrics.write_samples(8, [SampleAnswers("b", "", "b8"), SampleAnswers("a", None, "a8")])
    assert [each.answers for each in first] == [[("student now (step 6)", "a6", True)]] * 2
    assert new.answers == [("teacher", "", False), ("student now (step 8)", "b8", False)]
    assert old.answers == [("student before (step 6)", "a6", True), ("student now (step 8)", "a8", False)]


def test_a_later_version_is_refused_and_kept(tmp_path):
    (tmp_path / "samples.jsonl").write_bytes(content := b'{"version": 2}\n')
    with pytest.raises(UserError, match=r"samples\.jsonl has version 2.*Upgrade"):
        begin(tmp_path, 1)
    assert stored(tmp_path) == content


def test_a_users_own_file_of_that_name_is_not_overwritten(tmp_path):
    (tmp_path / "samples.jsonl").write_text("mine")
    (problem,) = RunFolder(tmp_path).problems()
    assert "holds samples.jsonl, which no run wrote" in problem.text


def test_the_console_shows_samples_and_answer_lengths(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "90")
    train = {"split": "train", "step": 1, "loss": 1.0, "tokens_per_second": 9.0, "share_of_limit": 0.5}
    train["step_seconds"], val = 75.0, {"split": "val", "step": 2, "val_lm": 1.0, "val_tokens": 1500}
    with contextlib.closing(Console(0, 2)) as console:
        for message in [train, train | ANSWERS | {"step": 2}, val | ANSWERS]:
            console(message)
        console(pickle.loads(pickle.dumps(validate(tmp_path, [0, 2])[-1])))
    shown = capsys.readouterr().err
    assert "Step 1 of 2, 01:15 left: loss 1.0000, 9 tokens/s, MFU 50%\n" in shown
    assert "Step 2 of 2: loss 1.0000, 9 tokens/s, MFU 50%, answers of 12.5 tokens, 25% cut off\n" in shown
    assert "Step 2, on 1,500 held-out tokens: val_lm 1.0000, answers of 12.5 tokens, 25% cut off\n" in shown
    assert "é\\u2028↵".ljust(28) + f" │ {'b0':28} │ b2\n" in shown


def test_a_terminal_names_each_phase_and_estimates_from_the_steps_alone(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    row = {"split": "train", "loss": 1.0, "tokens_per_second": 9.0, "share_of_limit": 0.5}
    with contextlib.closing(Console(10, 100)) as console:
        console(row | {"step": 11, "step_seconds": 500.0})
        console(Phase("Validating", 3, 8))
        console(row | {"step": 12, "step_seconds": 1.0})
    shown = capsys.readouterr().err
    assert "Validating after step 11, batch 3 of 8 (00:00)" in shown and "Step 12 of 100, 01:28 left" in shown


class Rendered(HTMLParser):
    """The text of each cell, as a browser shows it."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.cells = set(), [""]
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag in ("th", "td"):
            self.cells.append("")
        self.cells[-1] += "\n" * (tag == "br")

    def handle_data(self, data):
        self.cells[-1] += data.replace("\n", "").replace("  ", " ").replace("\xa0", " ")


@pytest.mark.parametrize("markdown", [True, False])
def test_tensorboard_renders_the_text_literally(tmp_path, markdown):
    texts = [
        "<|im_start|>user\n<script>alert(1)</script></td></table><!-- &amp; &#60; \\* 'é\"",
        "a | b\n---|---\n\n```py\n    x  = `1`\n```\n\n# *c* __d__ ![e](x.png) <img src=x.png> [f](g) <a@b.c>",
    ]
    with begin(tmp_path, tensorboard=True) as metrics:
        metrics.write_samples(0, [SampleAnswers(texts[0], texts[1], " \x1b\x02")])
        metrics.write_samples(2, [SampleAnswers(texts[0], texts[1], "", student_truncated=True)])
    event = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("samples/1/text_summary")[-1]
    page = Rendered(text_array_to_html(np.array(event.tensor_proto.string_val, dtype=object), markdown))
    labels = ["prompt", "teacher", "student before (step 0)", "student now (step 2), cut off"]
    assert event.step == 2 and page.cells[-8:] == [*labels, *texts, " \\x1b\\x02", ""]
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td", "br"}


def test_wandb_gets_no_samples_and_validation_has_curves_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    RunFolder(tmp_path).note(origins={"teachers": [], "base": [], "data": []})
    with begin(tmp_path, wandb_project="project") as metrics:
        metrics.write({"split": "train", "step": 1, "answer_length": 3.0})
        metrics.write({"split": "val", "step": 1, "val_lm": 1.0, "answer_length": 4.0})
        metrics.write_samples(1, [SampleAnswers("private", "private", "private")])
    assert [call.args[0] for call in wandb.init.return_value.log.call_args_list] == [
        {"step": 1, "answer_length": 3.0},
        {"step": 1, "val_lm": 1.0, "val_answer_length": 4.0},
    ]
    assert "'private'" not in str(wandb.mock_calls)
