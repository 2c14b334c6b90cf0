"""The verdict, as the terminal, the report and the card give it."""

import json

import pytest

from nemo_kd.config.schema import TrainerConfig
from nemo_kd.errors import UserError
from nemo_kd.report import verdict_text, write_card
from nemo_kd.runs.scores import ScoreFiles
from nemo_kd.scoring.scores import ScoredAnswer, ScoredExample, Scores
from tests.report.test_report import AFTER, BEFORE, Page, train, write_run

SIZES = {
    role: {"parameters": count, "flops": 2 * count, "dtype": "float32"}
    for role, count in {"teacher": 2000, "student": 900}.items()
}


def example(ours, theirs, text="", cut=(False, False)):
    teacher = None if theirs is None else ScoredAnswer(f"teacher's{text}", cut[1], theirs)
    return ScoredExample(
        "a, line 1", f"prompt{text}", f"gold{text}", ScoredAnswer(f"ours{text}", cut[0], ours), teacher
    )


def scored_run(folder, examples, function="json", loss=0.7, **noted):
    scores = Scores(examples, 300.0, examples[0].teacher and 150.0)
    rows = [BEFORE, train(1), train(2, kd_logits=loss), AFTER | {"val_score": scores.student.value}]
    write_run(folder, rows, {"score": {"function": function}, "data": {"global_batch_size": 8}})
    (folder / "run.json").write_text(json.dumps({"sizes": SIZES} | noted))
    ScoreFiles(folder).write(2, scores)
    return folder


MANY = [example(1, 1)] * 410 + [example(0, 1)] * 460 + [example(0, 0)] * 90


def test_all_three_open_with_the_same_verdict(tmp_path):
    headline, basis = verdict_text(scored_run(tmp_path, MANY)).splitlines()
    assert headline == (
        "The student keeps 47% (44% to 50%) of the teacher's score, with 45% of its parameters, at 2.0 times its "
        "speed of generating."
    )
    assert "960 held-out prompts at step 2" in basis and "0.427 (0.396 to 0.459), and the teacher 0.906" in basis
    page = Page(tmp_path)
    assert page.texts["p"][:2] == [headline, basis.replace("`", "")]
    assert page.texts["h2"][0] == "Where the teacher does better" and "on 460 example(s)" in page.source
    assert page.texts["dt"][:4] == ["prompt", "reference", "teacher, scored 1", "student, scored 0"]
    assert page.texts["dd"] == ["prompt", "gold", "teacher's", "ours"] * 50
    write_card(tmp_path, tmp_path, {"teachers": [], "base": [], "data": []}, dtype="float32")
    assert f"{headline}\n\n{basis}\n" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("examples", "keys", "words"),
    [
        ([example(1, 1)] * 8, {}, "too small to tell"),
        ([example(0.5, 0.75)], {}, "too small to tell"),
        ([example(1, None), example(0, None)], {}, "too small to tell"),
        ([example(0, 0)] * 300, {}, "The teacher scores 0"),
        (MANY + [example(None, 1)] * 40, {}, "no score for 40 of 1,000 prompts"),
        (MANY, {"loss": 0.01, "training_sequences": 4}, "memorized its training rows: after 4 passes"),
        (MANY + [example(0, 1, cut=(True, False))] * 240, {}, "20% of the student's were cut off. The teacher's end"),
        (MANY + [example(0, 0, cut=(True, True))] * 240, {}, "Raise score.max_new_tokens"),
    ],
)
def test_each_warning(tmp_path, examples, keys, words):
    _, _, warning = verdict_text(scored_run(tmp_path, examples, **keys)).splitlines()
    assert words in warning and warning.replace("`", "") in Page(tmp_path).texts["p"]


@pytest.mark.parametrize("keys", [{"loss": 0.01, "training_sequences": 16}, {"loss": 0.2, "training_sequences": 4}])
def test_one_pass_or_a_gap_that_was_there_at_the_start_is_not_memorizing(tmp_path, keys):
    assert "memorized" not in verdict_text(scored_run(tmp_path, MANY, **keys))


def test_it_never_passes_an_earlier_steps_score_off_as_the_students(tmp_path):
    with (scored_run(tmp_path, MANY) / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"split": "val", "step": 3}) + "\n")
    assert verdict_text(tmp_path).startswith("The scores of step 3 are missing.")
    (tmp_path / "run.json").write_text('{"best_step": 2}')
    assert "failed at every validation after step 2" in verdict_text(tmp_path)
    (tmp_path / "run.json").write_text('{"best_step": 2, "scored": {"after": 2}}')
    assert "keeps" not in verdict_text(tmp_path)


def test_negative_scores_have_no_share(tmp_path):
    text = verdict_text(scored_run(tmp_path, [example(-2, -1), example(-4, -1)] * 200))
    assert text.startswith("The student scores -3.000 (-3.098 to -2.902) to the teacher's -1.000")


def test_without_a_score_it_says_what_the_figures_cant_show(tmp_path):
    text = verdict_text(write_run(tmp_path, [BEFORE, train(1), train(2), AFTER]))
    assert "can't show whether whole answers are right" in text and "score.function" in text
    assert Page(tmp_path).texts["p"][:2] == text.replace("`", "").splitlines()


def test_a_users_text_stays_text_and_stays_out_of_the_card(tmp_path):
    text = '</dd></dl><script>alert(1)</script><img src=x onerror="x">&amp;\x1b[2J{{ 1 }}'
    hostile = example(0, 1, text)._replace(prompt=[{"role": text, "content": text}], reference={text: 1})
    page = Page(scored_run(tmp_path, [hostile], function=f"{text}:f"))
    assert not {"script", "img"} & {tag for tag, _ in page.tags} and "\x1b" not in page.source
    shown = text.replace("\x1b", "\\x1b")
    assert page.texts["dd"] == [f"{shown}: {shown}", json.dumps({text: 1}), f"teacher's{shown}", f"ours{shown}"]
    write_card(tmp_path, tmp_path, {"teachers": [], "base": [], "data": []}, dtype="float32")
    assert "alert" not in (tmp_path / "README.md").read_text() + verdict_text(tmp_path)


def test_a_damaged_file_of_scores_is_missing_and_a_later_one_is_refused(tmp_path):
    (file,) = (scored_run(tmp_path, MANY) / "scores").iterdir()
    file.write_text(file.read_text()[:1000])
    assert verdict_text(tmp_path).startswith("The scores of step 2 are missing.")
    file.write_text('{"version": 2}')
    with pytest.raises(UserError, match="Upgrade"):
        verdict_text(tmp_path)


@pytest.mark.parametrize(("steps", "interval"), [(1, 1), (9, 9), (20, 5), (80, 10), (1000, 125), (10**6, 250)])
def test_a_short_run_validates_often_enough_for_a_curve(steps, interval):
    assert TrainerConfig().steps_between_validations(steps) == interval
    assert TrainerConfig(val_check_interval=7).steps_between_validations(steps) == 7
