import json
import re

import pytest

from nemo_kd import compare
from tests.report.test_report import AFTER, BEFORE, train, write_run


def run(folder, config, *rows, **state):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, "exported_step": 2} | state))
    return write_run(folder, [BEFORE, train(1), train(2), *rows], config | {"out_dir": str(folder)})


@pytest.fixture
def compared(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        assert compare.main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return call


def test_runs_are_sorted_by_the_kl_and_not_by_their_own_objective(compared, tmp_path):
    run(tmp_path / "sweep/0", {"loss": {"name": "jsd"}}, AFTER | {"val_kd_logits": 0.1, "val_kl": 0.9})
    run(tmp_path / "sweep/1", {}, AFTER)  # as release 0.1.0 wrote it
    run(tmp_path / "sweep/2", {"loss": {"name": "tvd"}}, AFTER | {"val_kd_logits": 0.2})
    assert compared("sweep").out == (
        "run  loss.name   step  val_kl  val_lm  val_top1_agreement  val_tokens\n"
        "1    forward_kl     2  0.7500  4.0000               50.0%       2,048\n"
        "0    jsd            2  0.9000  4.0000               50.0%       2,048\n"
        "2    tvd            2       -  4.0000               50.0%       2,048\n"
    )
    page = (tmp_path / "sweep/compare.html").read_text()
    first_chart = page.split("<figure>")[1]
    assert re.findall(r'class="run-(\d)[^>]*>● (\d): ([\d.]+)', first_chart) == [("0", "1", "0.75"), ("1", "0", "0.9")]
    best = json.loads(compared("sweep/0", "sweep/1", "sweep/0/", "--json").out)["runs"]
    assert [(each["settings"], each["metrics"]["val_kl"]) for each in best] == [
        ({"loss.name": "forward_kl"}, 0.75),
        ({"loss.name": "jsd"}, 0.9),
    ]
    assert (tmp_path / "compare.html").exists()


def test_it_says_what_makes_figures_differ_in_kind(compared, tmp_path):
    run(tmp_path / "a", {"data": {"val_path": "x"}}, AFTER)
    run(tmp_path / "b", {}, exported_step=None)
    run(tmp_path / "c", {}, AFTER | {"step": 1, "val_kd_logits": 0.5}, AFTER, best_step=1, exported_step=1)
    (tmp_path / "queued/logs").mkdir(parents=True)
    printed = compared(".")
    assert [line.split()[:4] for line in printed.out.splitlines()[1:4]] == [
        ["c", "null", "1", "0.5000"],
        ["a", "x", "2", "0.7500"],
        ["b", "null", "0", "2.5000"],
    ]
    assert "differ in data.val_path" in printed.out and "latest validation: b." in printed.out
    assert "no run has started in queued" in printed.err


def test_users_text_stays_text(compared, tmp_path):
    text = '"><script>{{ 7 * 7 }}\x1b[2J'
    run(tmp_path / "<img src=x>", {"teacher": {"system_prompt": text}}, AFTER)
    run(tmp_path / "b", {}, AFTER)
    assert "\x1b" not in compared(".", "--out", "my page.HTML").out
    page = (tmp_path / "my page.HTML").read_text()
    assert "<script" not in page and "<img" not in page and "{{ 7 * 7 }}" in page


def test_mistakes(compared, tmp_path):
    assert re.search(r"nowhere is not a folder.*\n.*holds no run", compared("nowhere", ".", status=2).err)
    run(tmp_path / "a", {}, AFTER)
    assert "ends in .html" in compared("a", "--out", "a/metrics.jsonl", status=2).err
    assert "can't be written" in compared("a", "--out", "a/run.json/x.html", status=2).err
