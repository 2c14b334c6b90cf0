import json
import math
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import yaml

from nemo_kd.errors import UserError
from nemo_kd.pruning.plan import PruningPlan, Removal, Width
from nemo_kd.report import charts, summary_table, write_report
from nemo_kd.runs.samples import SampleAnswers, SampleRow

BEFORE = {
    "split": "val",
    "step": 0,
    "val_lm": 6.0,
    "val_teacher_lm": 3.0,
    "val_kd_logits": 2.5,
    "val_top1_agreement": 0.125,
}
AFTER = {
    "split": "val",
    "step": 2,
    "val_lm": 4.0,
    "val_teacher_lm": 3.0,
    "val_kd_logits": 0.75,
    "val_top1_agreement": 0.5,
    "val_tokens": 2048,
}


def train(step, **values):
    row = {"split": "train", "step": step, "loss": 1 / step, "kd_logits": 1 / step, "grad_norm": 2.0, "lr": 3e-4}
    return row | {"step_tokens": 500, "consumed_tokens": 500 * step, "step_seconds": 2.0} | values


def write_run(folder, rows, config=None):
    (folder / "config.yaml").write_text(yaml.safe_dump(config or {"seed": 1}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def cells(folder):
    return [re.split(r"\s{2,}", line.strip()) for line in summary_table(folder).splitlines() if "means" not in line]


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts = [], {}
        self.source = write_report(folder).read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.tags[-1][0], []).append(data.strip())


def test_table_compares_teacher_and_student(tmp_path):
    write_run(tmp_path, [BEFORE, train(1), AFTER | {"step": 1, "val_lm": 5.0}, train(2), AFTER])
    assert summary_table(tmp_path) == (
        "                 loss  perplexity     KL  top-1 agreement\n"
        "teacher         3.000        20.1      -                -\n"
        "student before  6.000       403.4  2.500            12.5%\n"
        "student after   4.000        54.6  0.750            50.0%\n"
        "These are means over 2,048 held-out tokens. The student after is that of step 2."
    )
    assert "over 2,048 held-out tokens" in Page(tmp_path).source
    assert Page(tmp_path).texts["td"] == [cell for row in cells(tmp_path)[1:] for cell in row[1:]]


def test_table_without_a_teacher_or_without_validation(tmp_path):
    write_run(tmp_path, [{"split": "val", "step": 0, "val_lm": 1000.0}, {"split": "val", "step": 1, "val_lm": 0.0}])
    assert cells(tmp_path) == [
        ["loss", "perplexity"],
        ["student before", "1000.000", "inf"],
        ["student after", "0.000", "1.0"],
    ]
    assert "data.val_path" in summary_table(write_run(tmp_path, [train(1)]))
    assert "data.val_path" in Page(tmp_path).source


@pytest.mark.parametrize(
    "loss", [{"name": "jsd"}, {"name": "forward_kl", "temperature": 2.0}, {"top_k": 8}, {"_target_": "a.B"}]
)
def test_another_divergence_is_not_called_kl(tmp_path, loss):
    write_run(tmp_path, [BEFORE, AFTER], {"loss": loss})
    assert cells(tmp_path)[0][2] == "divergence"
    assert "KL" not in Page(tmp_path).source


def test_every_term_has_a_curve_and_throughput_is_computed(tmp_path):
    rows = [
        BEFORE,
        train(1, loss=1.5, kd_hidden=0.5, router_loss=1, note="x"),
        train(2, step_seconds=0.5),
        train(3),
        AFTER,
    ]
    page = Page(write_run(tmp_path, rows))
    assert page.texts["figcaption"] == [
        "Training objective",
        "Teacher–student KL",
        "Language-model loss",
        "Top-1 agreement",
        "Hidden-state loss",
        "Gradient norm",
        "Learning rate",
        "router_loss",
        "Tokens per second",
    ]
    assert "<b>250</b>tokens a second" in page.source
    assert "<b>1.5k</b>tokens" in page.source


def test_no_chart_repeats_another(tmp_path):
    rows = [BEFORE | {"val_kl": 2.5}, train(1, share_of_limit=0.25), AFTER | {"val_kl": 0.75}]
    page = Page(write_run(tmp_path, rows))
    assert page.texts["figcaption"][:2] == ["Teacher–student KL", "Language-model loss"]
    assert len(page.texts["figcaption"]) == 6 and "<b>25%</b>MFU" in page.source
    page = Page(write_run(tmp_path, rows, {"loss": {"name": "jsd"}}))
    assert page.texts["figcaption"][:2] == ["Teacher–student divergence", "Teacher–student KL"]
    assert cells(tmp_path)[0][2:4] == ["KL", "divergence"]


def test_the_settings_that_differ_stand_out(tmp_path):
    page = Page(write_run(tmp_path, [BEFORE], {"seed": 1234, "out_dir": "x", "optim": {"lr": 0.5, "beta1": 0.9}}))
    assert re.findall(r"<span>(.*)=<b>(.*)</b>", page.source) == [("optim.lr", "0.5")]


def test_points_lie_where_the_axes_say():
    chart = charts.chart("", {"train": {0: 4.0, 5: 1.0, 10: 0.0}}, last_step=10)
    x, y = ({text: place for place, text in ticks} for ticks in (chart.x_ticks, chart.y_ticks))
    assert (x["0"], x["10"], y["4"], y["0"]) == (0, charts.WIDTH, 0, charts.HEIGHT)
    assert chart.lines[0].dots == [(x["0"], y["4"]), (x["10"] / 2, y["1"]), (x["10"], y["0"])]


@pytest.mark.parametrize(
    "values", [[0.0], [3e-4], [-5, -5], [3.3701, 3.3702], [1e-30, 1e30], [math.nan], [1, math.inf]]
)
def test_awkward_ranges_stay_inside_distinct_ticks(values):
    chart = charts.chart("", {"train": dict(enumerate(values, 1))}, last_step=len(values))
    labels = [text for _, text in chart.y_ticks]
    assert 2 <= len(set(labels)) == len(labels) <= 8
    assert len(chart.lines[0].dots) == sum(map(math.isfinite, values))
    assert all(0 <= y <= charts.HEIGHT for _, y in chart.lines[0].dots)


@pytest.mark.parametrize("steps", [0, 1])
def test_very_short_runs(tmp_path, steps):
    page = Page(write_run(tmp_path, [train(step + 1) for step in range(steps)]))
    assert f"<b>{steps}</b>steps" in page.source
    assert ("<circle" in page.source) == bool(steps)


def test_a_long_run_is_small_and_keeps_its_spike_and_its_nan(tmp_path):
    rows = [train(step) for step in range(1, 100_001)]
    rows[54_320] |= {"grad_norm": 800.0, "loss": math.nan}
    page = Page(write_run(tmp_path, rows))
    assert len(page.source) < 150_000
    assert "800" in page.texts["text"]
    assert "at 1 step(s), first at 54321" in page.source


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    text = '"></pre><script src="x.js">{{ 7 * 7 }} é &amp;'
    folder = tmp_path / "<img src=x>"
    folder.mkdir()
    page = Page(write_run(folder, [train(1, **{text: 1.0})], {"teacher": {"path": text}, "data": {"path": [1, text]}}))
    assert page.texts["h1"] == [folder.name]
    assert text in page.texts["b"] and text in page.texts["figcaption"]
    assert yaml.safe_load(page.texts["pre"][0])["teacher"]["path"] == text
    assert not [tag for tag, attrs in page.tags if tag == "script" or {"src", "href"} & set(attrs)]
    assert not re.search(r"url\(|@import", page.source)


def test_pruning_is_shown(tmp_path):
    plan = PruningPlan(
        before={"num_layers": 3, "num_attention_heads": 2, "parameters": 2000},
        after={"num_layers": 2, "num_attention_heads": 1, "parameters": 1500},
        layers=[0, 2],
        removals=[Removal(layer=1, kl=0.25)],
        width=Width(heads={0: [1], 2: [0]}),
    )
    (tmp_path / "pruning.json").write_text(plan.model_dump_json())
    page = Page(write_run(tmp_path, [train(1)]))
    assert page.texts["del"] == ["1", "0", "1"]
    assert {"2,000", "1,500", "75%", "0.250"} <= set(page.texts["td"])


def test_repeated_steps_and_an_unfinished_line(tmp_path):
    write_run(tmp_path, [BEFORE, AFTER | {"val_lm": 9.0}, AFTER])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"split": "val", "st')
    assert cells(tmp_path)[-1][1] == "4.000"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", b"\n[]\n", "metrics.jsonl, line 2"),
        ("metrics.jsonl", b"\xff\xfd", "metrics.jsonl is not UTF-8"),
        ("config.yaml", b"a: [", "config.yaml is not valid"),
        ("pruning.json", b'{"version": 99}', "pruning.json is not a version 1"),
    ],
)
def test_a_damaged_file_is_named_and_the_old_report_stays(tmp_path, name, content, message):
    old = Page(write_run(tmp_path, [train(1)])).source
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        write_report(tmp_path)
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == old


def test_needs_no_torch():
    code = "import sys, nemo_kd.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_last_samples_are_shown_as_text(tmp_path):
    assert "Samples" not in Page(write_run(tmp_path, [train(1)])).texts["h2"]
    text = "<|im_start|></div><script>{{ 7 * 7 }}\n\n    &amp;"
    samples = [
        SampleRow(step, SampleAnswers(text, text, f"{step}\r.", student_truncated=not step)) for step in (0, 1, 2)
    ]
    (tmp_path / "samples.jsonl").write_bytes(b"".join(map(SampleRow.line, samples)) + b'{"vers')
    page = Page(tmp_path)
    assert page.texts["th"] == ["prompt", "teacher", "student before (step 0), cut off", "student now (step 2)"]
    assert page.texts["div"] == [text, text, "0\\r.", "2\\r."]


def test_on_policy_rows_mix_with_ordinary_ones(tmp_path):
    answers = {"answer_length": 12.5, "truncated_share": 0.25}
    rows = [BEFORE, train(1, lm=3.0), train(2, **answers), train(3, lm=2.0), AFTER | {"step": 3}]
    page = Page(write_run(tmp_path, rows))
    legends = {
        title: re.findall(r"● ([^<]+)", legend)
        for title, legend in re.findall(r"<figcaption>(.*)</figcaption>\n(.*)", page.source)
    }
    assert legends["Teacher–student KL"] == ["train 0.3333", "on-policy 0.5", "held-out 0.75"]
    assert legends["Language-model loss"] == ["train 2", "held-out 4", "teacher 3"]
    assert (legends["Answer length, tokens"], legends["Answers cut off"]) == (["on-policy 12.5"], ["on-policy 25%"])
    for text in (page.source, summary_table(tmp_path)):
        assert "on-policy in 1 of 3 step(s)" in text and "Validation was on" not in text

    write_run(tmp_path, [BEFORE, train(1, **answers), train(2, **answers), AFTER | answers])
    header, _, before, after, *notes = cells(tmp_path)
    assert [row[-2:] for row in (header, before, after)] == [
        ["answer length", "cut off"],
        ["-", "-"],
        ["12.5", "25.0%"],
    ]
    assert "Validation was on the student's own answers" in notes[1][0]
    page = Page(tmp_path)
    assert "● held-out 25%" in page.source and "answer_length" not in page.source


def test_a_run_that_ended_before_its_first_on_policy_step_is_not_called_on_policy(tmp_path):
    write_run(tmp_path, [BEFORE, train(1), AFTER], {"on_policy": {"fraction": 1, "start_step": 9}})
    assert "on-policy" not in summary_table(tmp_path) + " ".join(Page(tmp_path).texts["p"])
