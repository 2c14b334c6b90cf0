"""The model card, as a Markdown parser and the Hub's own library read it."""

import json

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from nemo_kd.config.command_line import to_yaml
from nemo_kd.config.schema import RunConfig
from nemo_kd.report import write_card
from nemo_kd.runs.origins import origins_of
from nemo_kd.runs.samples import SampleAnswers, SampleRow

COMMIT = "0123456789" * 4
ROWS = [
    {"split": "val", "step": 0, "val_lm": 3.0, "val_teacher_lm": 2.0, "val_kd_logits": 1.25},
    {"split": "train", "step": 1, "consumed_tokens": 4096},
    {"split": "val", "step": 1, "val_lm": 2.5, "val_teacher_lm": 2.0, "val_kd_logits": 0.625},
]


@pytest.fixture
def card(tmp_path):
    def write(earlier=None, **keys):
        config = RunConfig.model_validate({"data": {"path": str(tmp_path / "corpus.txt")}} | keys)
        (tmp_path / "config.yaml").write_text(to_yaml(config))
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
        write_card(tmp_path, tmp_path, origins_of(config, earlier or {}), dtype="float32")
        written = ModelCard.load(tmp_path / "README.md")
        assert str(tmp_path) not in written.content
        return written

    return write


def model(folder, readme=None):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    if readme is not None:
        (folder / "README.md").write_text(readme)
    return {"path": str(folder)}


def line(card, label):
    return "\n".join(each for each in card.text.splitlines() if each.startswith(f"- **{label}:**"))


def test_models_and_data_from_the_hub_are_named_with_their_licences(card, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    model(tmp_path / f"hub/models--big--teacher/snapshots/{COMMIT}", "---\nlicense: other\nlicense_name: mine-2\n---\n")
    base = model(tmp_path / f"hub/models--small--base/snapshots/{COMMIT}", "---\r\nlicense: [mit, cc-by-4.0]\r\n---")
    written = card(
        teacher={"path": f"big/teacher@{COMMIT}"},
        student=base | {"prune": {"num_layers": 3}},
        data={"path": [0.7, "hf://some/text:en", 0.3, str(tmp_path / "notes.txt")]},
        loss={"name": "jsd", "temperature": 2},
    )
    assert (written.data.base_model, written.data.datasets, written.data.license) == ("small/base", ["some/text"], None)
    assert line(written, "Teacher") == "- **Teacher:** `big/teacher`, whose licence is `mine-2`."
    assert line(written, "Base model") == "- **Base model:** `small/base`, whose licence is `mit, cc-by-4.0`."
    assert line(written, "Data") == "- **Data:** `some/text`.\n- **Data:** `notes.txt` (local)."
    assert line(written, "Objective") == "- **Objective:** `loss=jsd`, `loss.temperature=2.0`, `balancer=dynamic`."
    assert "`num_layers=3`" in line(written, "Pruning")
    assert "| student after | 2.500 | 12.2 | 0.625 |" in written.text and "4,096 tokens" in written.text


@pytest.mark.parametrize(
    "readme",
    [
        None,
        "Apache is a web server.\nlicense: mit",
        "---\nlicense:\n---",
        "---\nlicense: [\n---",
        "---\nlicense: {a: b}\n---",
        "---\n- license\n---",
        "---\nlicense: " + "[" * 5000 + "\n---",
    ],
    ids=range(7),
)
def test_a_licence_that_is_not_stated_is_unknown(card, tmp_path, readme):
    written = card(teacher=model(tmp_path / "apache-2.0-llama", readme), student={"architecture": {"num_layers": 2}})
    assert line(written, "Teacher").endswith("(a local checkpoint), whose licence is unknown.")
    assert "random weights" in line(written, "Base model") and written.data.base_model is None


def test_a_users_text_stays_text(card, tmp_path):
    text = "`<img src=x onerror=y>` [a](b) | {{ 7*7 }}\n\n---\nlicense: mit\n# Title\u2028"
    keys = {"loss": {"_target_": text, "key": "hf_secret"}, "pairs": {"layers": [[text, text]]}}
    teacher = model(tmp_path / text, f"---\nlicense: {json.dumps(text)}\n---")
    written = card(teacher=teacher, data={"path": str(tmp_path / text)}, **keys)

    def structure(card):
        tokens = MarkdownIt("commonmark").enable("table").parse(card.text)
        return [token.type for token in tokens], {child.type for token in tokens for child in token.children or []}

    plain = card(teacher=model(tmp_path / "plain"))
    assert structure(written) == structure(plain) and written.data.to_dict() == plain.data.to_dict()
    assert "7*7" in written.text and "hf_secret" not in written.text


def test_the_note_under_the_results_is_no_row_of_their_table(card, tmp_path):
    page = MarkdownIt("commonmark").enable("table").render(card(teacher=model(tmp_path / "teacher")).text)
    assert page.count("<tr>") == 4 and "</table>\n<p>These are means" in page


def test_a_resumed_run_keeps_its_base_and_names_every_teacher(card, tmp_path):
    first, second = (model(tmp_path / name, f"---\nlicense: {name}-1.0\n---") for name in ("first", "second"))
    earlier = origins_of(RunConfig.model_validate({"teacher": first, "data": {"path": "pydoc://topics"}}), {})
    written = card(earlier, teacher=second, student=second)
    assert "`first-1.0`" in line(written, "Teacher") and "`second-1.0`" in line(written, "Teacher")
    assert "second" not in line(written, "Base model") and "pydoc://topics" in line(written, "Data")


def test_runs_with_no_teacher_or_a_recorded_one_say_so(card, tmp_path):
    student = model(tmp_path / "student")
    plain = card(student=student, balancer={"alpha": 0})
    assert line(plain, "Teacher").endswith("none.") and "language-model loss alone" in line(plain, "Objective")
    assert "recorded predictions" in line(card(student=student, teacher={"logits": str(tmp_path)}), "Teacher")


def test_an_on_policy_run_says_so_and_shows_no_samples(card, tmp_path):
    assert "on-policy" not in card().text.lower()
    (tmp_path / "samples.jsonl").write_bytes(SampleRow(1, SampleAnswers("private", "private", "private")).line())
    (tmp_path / "config.yaml").write_text("on_policy: {fraction: 0.5, temperature: 0, batch_size: 8}")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"split": "train", "step": 2, "answer_length": 3, "truncated_share": 0}) + "\n")
    write_card(tmp_path, tmp_path, {"teachers": [], "base": [], "data": []}, dtype="float32")
    written = ModelCard.load(tmp_path / "README.md")
    assert line(written, "On-policy") == "- **On-policy:** `on_policy.fraction=0.5`, `on_policy.temperature=0`."
    assert " Training was on-policy in 1 of 2 step(s)" in written.text and "private" not in written.content
