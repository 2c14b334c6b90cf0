"""Which prompts are scored, against what, and how a user's function is called. No model runs here."""

import contextlib
import json
import logging
from pathlib import Path

import pytest

from nemo_kd.config.keys import validate
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import load_tokenizer, prepare_data
from nemo_kd.errors import UserError
from nemo_kd.scoring.scorer import Scorer, try_out_score
from nemo_kd.scoring.scores import Generated
from tests.data.helpers import AGENT, call, jsonl, save_tokenizer, turns

OURS = "tests.scoring.functions:"
PAIRS = [{"prompt": f"the mill {number}", "completion": f"oil {number}", "id": number} for number in range(40)]
OTHERS = [row | {"prompt": "a lobster"} for row in PAIRS[:3]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), chat_template=AGENT)


@pytest.fixture
def prepared(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def prepare(held_out, function="exact", data=None, **score):
        path = held_out if isinstance(held_out, Path) else held_out and jsonl(tmp_path / "val.jsonl", held_out)
        data = {"path": str(jsonl(tmp_path / "train.jsonl", PAIRS)), "val_path": path and str(path)} | (data or {})
        values = {"data": data, "score": {"function": function} | score, "trainer": {"timeout_minutes": 1}}
        config = RunConfig.model_validate(values)
        more = {"teacher_tokenizer": None, "vocab_size": 400, "cache_dir": tmp_path / "cache", "seed": 0}
        return config, prepare_data(config.data, student_tokenizer=folder, score=config.score, **more)

    return prepare


def scores(config, data, *answers, teachers=()):
    tokenizer = load_tokenizer(data.tokenizer_dir)

    def generated(texts):
        ids = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return Generated([(each, each[-1:] != [3]) for each in ids], 1.0) if texts else None

    with contextlib.closing(Scorer(config, data)) as scorer:
        return scorer.scores(generated(answers), generated(teachers))


def test_only_held_out_rows_are_scored_whatever_their_order_or_the_packing(prepared, tmp_path):
    _, data = prepared(None, data={"val_fraction": 0.5}, max_examples=7)
    trained = {tuple(prompt.tokens) for at in range(len(data.train.by_id)) for prompt in data.sequences.prompts(at)}
    assert len(data.scored) == 7 and not trained & {tuple(each.tokens) for each in data.scored}
    assert all(each.reference == f"oil {each.columns['id']}" for each in data.scored)
    other = {"path": str(jsonl(tmp_path / "other.jsonl", PAIRS[::-1])), "pack": True, "val_max_tokens": 30}
    _, again = prepared(None, data={"val_fraction": 0.5} | other, max_examples=7)
    assert [each.prompt for each in again.scored] == [each.prompt for each in data.scored][::-1]


def test_rows_that_share_a_line_are_told_apart(prepared, tmp_path):
    (file := tmp_path / "one_line.json").write_text(json.dumps(PAIRS))
    ours, expected = (prepared(None, data={"val_fraction": 0.3} | more)[1] for more in ({"path": str(file)}, {}))
    assert [each.columns for each in ours.scored] == [each.columns for each in expected.scored]
    assert len(ours.scored) == len(ours.val) > 5


def test_copies_of_a_row_are_chosen_last(prepared):
    rows = [{"prompt": f"a {number}", "completion": "of"} for number in range(20) for _ in range(3)]
    assert len({each.prompt for each in prepared(rows, max_examples=20)[1].scored}) == 20
    assert len(prepared(rows)[1].scored) == 60


def test_a_prompt_that_is_trained_on_with_another_answer_is_not_held_out(prepared, caplog):
    seen = [{"prompt": PAIRS[1]["prompt"], "completion": "blue"}, {"prompt": PAIRS[2]["prompt"], "reference": "red"}]
    _, data = prepared([*seen, {"prompt": "the mill", "reference": "red"}])
    assert [each.prompt for each in data.scored] == ["the mill"] and not data.scores_training_prompts
    assert "2 of the 3 prompts" in caplog.text
    assert prepared(seen)[1].scores_training_prompts


def test_a_prompt_is_the_templates_own_and_ends_before_the_last_answer(prepared, folder):
    asked = turns(("system", "blue"), ("user", "a"), ("assistant", "sea."), ("user", "the"))
    _, data = prepared([{"messages": [*asked, *turns(("assistant", "oil,"))]}], data={"split_turns": True})
    (prompt,) = data.scored
    assert prompt.tokens == load_tokenizer(folder).apply_chat_template(
        asked, add_generation_prompt=True, return_dict=False
    )
    assert (prompt.prompt, prompt.reference) == (asked, "oil,")


def test_reasoning_is_left_out_of_the_answer_and_of_the_reference(prepared):
    rows = [{"prompt": f"a {number}", "completion": "<think>7</think>\n\n4"} for number in range(4)]
    answers = ["<think>5</think> 4<|im_end|>", "<think>4</think>5<|im_end|>", "<think>it's 4", "3</think>4"]
    for function in ("exact", "contains", "json", "number"):
        found = scores(*prepared(rows, function), *answers).examples
        assert [(each.student.score, each.student.truncated) for each in found] == [(1, 0), (0, 0), (0, 1), (1, 1)]


def test_tool_calls_are_compared_by_name_and_arguments(prepared):
    answer = {"role": "assistant", "content": "", "tool_calls": [call("find", kind="oil", most=2)]}
    rows = [{"messages": [*turns(("user", text)), answer]} for text in "ab"]
    answers = (f'[TOOL_CALLS]find {{"most": {most}, "kind": "oil"}}<|im_end|>' for most in (2, 3))
    assert [each.student.score for each in scores(*prepared(rows, "json"), *answers).examples] == [1, 0]


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ('{"prompt": "a", "reference": "the blue sea."}', None),
        ('{"prompt": "a", "completion": "no", "Gold Answer": "the blue sea."}', "gold_answer"),
        ('{"prompt": "a", "reward_model": {"ground_truth": "the blue sea."}}', "reward_model.ground_truth"),
        ('{"question": "a", "answer": "the blue sea."}', "answer"),
        ('{"prompt": "a", "gold": [{"role": "assistant", "content": "the blue sea."}]}', "gold"),
        ("My test set\n\nPrompt;Reference\n\na;the blue sea.\n;\n", None),
    ],
)
def test_where_a_reference_comes_from(prepared, tmp_path, content, column, caplog):
    (file := tmp_path / ("val.jsonl" if content[0] == "{" else "val.csv")).write_text(content)
    with caplog.at_level(logging.WARNING):
        config, data = prepared(file, reference_column=column)
    assert scores(config, data, "the blue sea.<|im_end|>").student.value == 1
    assert "unused" not in caplog.text or column == "reward_model.ground_truth"
    assert "no answer" not in caplog.text


def test_prompts_alone_are_scored_and_change_no_training_sample(prepared):
    rows = [{"prompt": "a"}, {"messages": turns(("user", "the"))}, {"prompt": "of", "completion": "oil"}]
    config, data = prepared(rows, OURS + "recording")
    assert [each.reference for each in data.scored] == [None, None, "oil"] and len(data.val) == 1
    assert data.training_fingerprint == prepared(rows[2:])[1].training_fingerprint
    scores(config, data, "blue<s><|im_end|>", "red<|im_end|>", "runs")
    given = json.loads(Path("arguments.json").read_text())
    assert given["prompts"] == ["a", turns(("user", "the")), "of"]
    assert given["completions"] == ["blue", turns(("assistant", "red")), "runs"]
    assert given["completion_ids"][0][-1] == 3 and given["completion"] == given["reference"] == [None, None, "oil"]


def test_both_means_are_over_the_same_examples(prepared):
    rows = [{"prompt": f"a {number}", "reference": text} for number, text in enumerate(["1", "x", "2", None])]
    found = scores(*prepared(rows, "number"), "1", "1", "1", "1", teachers=["1", "1", "2", "2"])
    assert (len(found.counted), found.student.value, found.teacher.value, found.share.value) == (2, 0.5, 1, 0.5)


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([{"prompt": "a"}], {}, "exact needs references"),
        (OTHERS[:1], {"function": "json"}, r"can't read any reference, such as that of .*val.jsonl, line 1"),
        ([{"prompt": "a", "gold": "b"}], {"reference_column": "gld"}, "which have prompt, gold. Did you mean gold"),
        ([{"text": "the mill of the sea."}], {}, "plain text lacks"),
        ([{"prompt": "a " * 50, "reference": "a"}], {"data": {"seq_length": 40}}, "line 1.. Raise that to"),
        (OTHERS, {"function": OURS + "raises"}, r"raised KeyError: 'content' \(.*functions.py, line \d+\)"),
        (OTHERS, {"function": OURS + "too_few"}, r"returned \[1.0\].* each of 3"),
        (OTHERS, {"function": OURS + "one_number"}, "returned 1.0"),
        (OTHERS, {"function": OURS + "texts"}, "returned"),
        (OTHERS, {"function": OURS + "not_finite"}, "returned .nan"),
        (OTHERS, {"function": OURS + "needs_more"}, "'ground_truth'. Its arguments can be prompt, completion, id"),
        (OTHERS, {"function": OURS + "absent"}, "can't be loaded: AttributeError"),
        (OTHERS, {"function": "absent:f"}, "can't be loaded: ModuleNotFoundError"),
    ],
)
def test_mistakes_are_found_before_any_model_loads(prepared, rows, keys, message):
    with pytest.raises(UserError, match=message):
        try_out_score(*prepared(rows, **keys))


def test_a_function_that_hangs_is_ended(prepared):
    config, data = prepared(OTHERS[:1], OURS + "hangs")
    config = config.model_copy(update={"trainer": config.trainer.model_copy(update={"timeout_minutes": 0.05})})
    with pytest.raises(UserError, match=r"took over 0\.75 s"):
        try_out_score(config, data)


@pytest.mark.parametrize(
    ("score", "message"),
    [
        ({"function": "JSON"}, "Did you mean json"),
        ({"function": "mine.check"}, "write mine:check"),
        ({"function": "mine.py:check"}, "write mine:check"),
        ({"max_examples": 3}, "no effect without score.function"),
    ],
)
def test_keys_that_cant_work_are_refused(score, message):
    assert any(message in problem.text for problem in validate(RunConfig, {"score": score})[1])


@pytest.mark.slow
def test_trls_own_functions_run_unchanged(prepared):
    rows = [{"prompt": turns(("user", f"a {number}")), "solution": r"$\frac{1}{2}$"} for number in range(3)]
    answers = [r"<think>a</think>\boxed{0.5}<|im_end|>", r"\boxed{1/2}<|im_end|>", r"<think>a</think>\boxed{2}"]
    for function, expected in {"accuracy_reward": [1, 1, 0], "think_format_reward": [1, 0, 1]}.items():
        found = scores(*prepared(rows, f"trl.rewards:{function}"), *answers)
        assert [each.student.score for each in found.examples] == expected
