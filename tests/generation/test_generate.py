"""The `generate` command: what it reads, what it writes, and how it goes on."""

import json
import subprocess
import sys

import pytest
import transformers

from nemo_kd import generate
from nemo_kd.config.data import DataConfig
from nemo_kd.data import prepare_data
from nemo_kd.data.answered import answered_row
from nemo_kd.data.prompts import question_sources, read_questions
from nemo_kd.errors import UserError
from nemo_kd.files.text import visible
from nemo_kd.jobs.generate.journal import AnswerFile
from tests.data.helpers import AGENT, CHATML, by_id, call, save_tokenizer, turns
from tests.generation.helpers import alone, answers_in, command_line, greedy, load, read_rows, run_generate, write_rows
from tests.tiny import tiny_hf
from tests.training_runs import also_on_gpus, rows, run_train, wait_for

ASK = turns(("system", "the mill"), ("user", "a lobster"))
EARLIER = turns(("user", "the sea."), ("assistant", "blue"), ("user", "a café"))
CALLED = [*ASK, {"role": "assistant", "content": "", "tool_calls": [call("find", kind="oil")]}, *turns(("tool", "red"))]
END_OF_TURN = 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    size = len(transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path_factory.mktemp("tokenizer"))))
    return save_tokenizer(tiny_hf(tmp_path_factory.mktemp("model"), tokens=size, num_hidden_layers=1, eos_token_id=1))


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture
def questions(model, tmp_path):
    def read(*given, **keys):
        config = DataConfig(path=str(write_rows(tmp_path / "prompts.jsonl", given)), **keys)
        return read_questions(config, question_sources(config), model, tmp_path / "cache")

    return read


def _as_trained_on(file, model, cache, **keys):
    """Each row's tokens up to its last label, and those of them that count."""
    config = DataConfig(path=str(file), seq_length=256, val_fraction=0, **keys)
    data = prepare_data(
        config, teacher_tokenizer=model, student_tokenizer=None, vocab_size=400, cache_dir=cache, seed=0
    )
    for sample in by_id(data):
        counted = sample["loss_mask"].nonzero()[0]
        labels = sample["labels"][counted].tolist()
        yield [*sample["tokens"][: counted[-1] + 1].tolist(), labels[-1]], labels


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": ASK}, ASK),
        ({"messages": [*EARLIER, *turns(("assistant", "to be replaced"))]}, EARLIER),
        ({"Prompt": "a lobster", "System": "the mill"}, ASK),
        ({"prompt": "a lobster", "completion": "to be replaced"}, ASK[1:]),
        ({"instruction": "a lobster", "input": "", "output": None}, ASK[1:]),
        ({"conversations": [{"from": "human", "value": "a lobster"}]}, ASK[1:]),
        ({"prompt": ASK, "chosen": turns(("assistant", "a")), "rejected": turns(("assistant", "b"))}, ASK),
    ],
)
def test_a_rows_prompt_is_what_a_server_would_build(questions, tokenizer, row, messages):
    ((prompt, asked, _),) = questions(row)
    assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert asked.messages == messages


def test_text_is_continued_and_ids_lose_their_last_answer(questions, tokenizer):
    assert [each.prompt for each in questions({"text": "the mill"})] == [tokenizer("the mill").input_ids]
    labelled = {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, -100, 8, 9]}
    assert [each.prompt for each in questions(labelled, {"input_ids": [5, 6]})] == [[5, 6, 7], [5, 6]]


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize(
    ("messages", "template", "text", "has_ids"),
    [
        (ASK, CHATML, "the blue sea.", False),
        (EARLIER, CHATML, "the blue sea.", False),
        (CALLED, AGENT, "oil, of 1914", False),
        (ASK, CHATML, "日本語。", False),
        (ASK, CHATML.replace("m.content", "m.content.split('</think>')[-1]"), "<think>a</think>the mill", None),
        (ASK, CHATML, " ", True),
    ],
)
def test_an_answered_row_trains_on_the_answer_after_the_same_prompt(
    questions, model, tokenizer, tmp_path, messages, template, text, has_ids, truncated
):
    read = questions({"messages": messages}, chat_template=template)
    (question,), answer = read, tokenizer(text, add_special_tokens=False).input_ids + [END_OF_TURN] * (not truncated)
    row = answered_row(question, answer, truncated, read.encoder, {})
    assert (row["messages"][-1], row["truncated"]) == ({"role": "assistant", "content": text}, truncated)
    assert has_ids is None or ("input_ids" in row) == has_ids

    file = write_rows(tmp_path / "answered.jsonl", [row])
    keys = {} if "input_ids" in row else {"chat_template": template}
    ((tokens, counted),) = _as_trained_on(file, model, tmp_path / "cache", **keys)
    assert tokens == question.prompt + answer and counted[-len(answer) :] == answer


@pytest.mark.stack
@also_on_gpus()
def test_a_teacher_answers_conversations_and_a_student_trains_on_them(model, tokenizer, tmp_path, capsys):
    asked = [ASK, EARLIER, ASK[1:]]
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=False) for each in asked]
    expected = [greedy(load(model), prompt, 6, (1, END_OF_TURN)) for prompt in prompts]
    data, out = write_rows(tmp_path / "prompts.jsonl", [{"messages": each} for each in asked]), tmp_path / "out.jsonl"
    written = run_generate(model, data, out, "--temperature", 0, "--max-new-tokens", 6)
    assert [row["messages"] for row in written] == [
        [*messages, {"role": "assistant", "content": tokenizer.decode(answer, clean_up_tokenization_spaces=False)}]
        for messages, answer in zip(asked, expected, strict=True)
    ]
    assert "3 rows" in (printed := capsys.readouterr().out) and "raise --max-new-tokens" in printed

    keys = {"teacher.path": model, "student.path": model, "data.path": out, "data.val_fraction": 0}
    keys |= {"data.seq_length": 128, "data.global_batch_size": 3, "trainer.max_steps": 1, "log.tensorboard": False}
    lengths = [len(counted) for _, counted in _as_trained_on(out, model, tmp_path / "cache")]
    assert rows(run_train(tmp_path / "run", keys))[0]["step_tokens"] == sum(lengths)


@pytest.mark.stack
def test_each_row_keeps_its_columns_and_its_answer_and_training_passes_over_them(model, tmp_path, capsys):
    request = {"model": "large", "user": "someone", "messages": ASK}
    given = [
        {"id": 1, "question": "a lobster", "answer": "red", "meta": {"page": [3]}},
        {"id": 2, "prompt": " "},
        {
            "id": 3,
            "prompt": "the mill",
            "reasoning": "on",
            "label": False,
            "truncated": True,
            "finish_reason": "length",
        },
        {"id": 4, "messages": [*ASK, *turns(("assistant", "blue"))], "reference": "the first"},
        {"custom_id": "5", "api_key": "k", "sent": {"Authorization": "k"}, "cost": float("inf"), "body": request},
    ]
    data, flags = write_rows(tmp_path / "prompts.jsonl", given), ("--temperature", 0, "--max-new-tokens", 3)
    written = run_generate(model, data, out := tmp_path / "out.jsonl", *flags)
    assert "has 5 rows" in capsys.readouterr().out
    kept = [{name: row[name] for name in row["kept_columns"]} for row in written]
    assert kept == [
        {"id": 1, "meta": {"page": [3]}, "reference": "red"},
        {"id": 2},
        {"id": 3, "reasoning": "on", "label": False, "input_truncated": True, "finish_reason": "length"},
        {"id": 4, "input_reference": "the first", "reference": "blue"},
        {"custom_id": "5", "cost": None},
    ]
    bare = [{name: row[name] for name in row.keys() - {"kept_columns", *row["kept_columns"]}} for row in written]
    files = (out, write_rows(tmp_path / "bare.jsonl", bare))
    ours, expected = (list(_as_trained_on(file, model, tmp_path / "cache")) for file in files)
    assert ours == expected and len(ours) == 4

    again = run_generate(model, out, tmp_path / "again.jsonl", *flags)
    assert [row.get("id") for row in again] == [1, 2, 3, 4, None]
    references = [again[3][name] for name in ("input_reference", "input_input_reference", "reference")]
    assert references == ["the first", "blue", written[3]["messages"][-1]["content"]]
    assert again[0]["reference"] == "red"  # its earlier answer is only a broken character, and so no text
    write_rows(data, [row | {"id": 0} for row in given])
    assert generate.main(command_line(model, data, out, *flags)) == 2
    assert "another set of columns" in capsys.readouterr().err


@pytest.mark.stack
def test_one_prompt_is_answered_through_the_template(model, tokenizer, capsys):
    answer = greedy(
        load(model),
        tokenizer.apply_chat_template(ASK[1:], add_generation_prompt=True, return_dict=False),
        3,
        (1, END_OF_TURN),
    )
    flags = ["--prompt", "a lobster", "--temperature", "0", "--max-new-tokens", "3", "trainer.precision=fp32"]
    assert generate.main([str(model), *flags]) == 0
    printed = capsys.readouterr()
    assert printed.out == visible(tokenizer.decode(answer)) + "\n" and "cut off after 3 tokens" in printed.err


@pytest.mark.stack
@pytest.mark.exhaustive
def test_a_killed_job_goes_on_in_another_layout_and_writes_the_same_file(model, tmp_path, capsys):
    data = write_rows(tmp_path / "prompts.jsonl", alone([[5 + row % 7] * (1 + row % 4) for row in range(120)]))
    out, journal, flags = tmp_path / "out.jsonl", tmp_path / ".out.jsonl.journal", ["--max-new-tokens", "10"]
    whole = run_generate(model, data, tmp_path / "whole.jsonl", *flags)
    assert len({tuple(answer) for answer in answers_in(whole)}) == 120  # though prompts repeat

    command = [sys.executable, "-m", "nemo_kd.generate", *command_line(model, data, out, *flags, "--batch-size", 1)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: journal.exists() and journal.read_text().count("\n") > 2)
        process.kill()
    assert not out.exists()
    assert generate.main(command_line(model, data, out, *flags, "seed=7")) == 2
    assert "was begun with seed=" in capsys.readouterr().err
    assert run_generate(model, data, out, *flags, keys={"parallel.tp": 2, "trainer.devices": 4}) == whole
    assert "Going on after" in capsys.readouterr().err
    assert run_generate(model, data, out, *flags) == whole and "finished already" in capsys.readouterr().out


def _take_up(path, **settings):
    with AnswerFile.locked(path) as file:
        file.begin(settings)
        return file, list(file.answers())


@pytest.mark.parametrize("harm", [lambda text: text[:-9], lambda text: text.replace("[[[6]", "[[[8]")])
def test_a_torn_or_damaged_block_is_answered_again(tmp_path, harm):
    out, journal = tmp_path / "out.jsonl", tmp_path / ".out.jsonl.journal"
    with AnswerFile.locked(out) as file:
        file.begin({})
        file.add([([5], True)])
        file.add([([6], True)])
    journal.write_text(harm(journal.read_text()))
    with AnswerFile.locked(out) as file:
        file.begin({})
        assert file.count == 1
        file.add([([7], False)])
        assert list(file.answers()) == [[[5], True], [[7], False]]


def test_no_file_is_overwritten(tmp_path):
    with AnswerFile.locked(out := tmp_path / "out.jsonl") as file:
        file.begin({"seed": 1})
        with pytest.raises(UserError, match="Another job"):
            _take_up(out)
        file.finish([{"text": "é"}])
    assert read_rows(out) == [{"text": "é"}] and _take_up(out, seed=1)[0].finished
    with pytest.raises(UserError, match=r"was written with seed=1 \(now 2\)"):
        _take_up(out, seed=2)
    (empty := tmp_path / "empty.jsonl").touch()
    with pytest.raises(UserError, match="exists already"):
        _take_up(empty)
    out.write_text("edited")
    with pytest.raises(UserError, match="exists already"):
        _take_up(out, seed=1)
    (tmp_path / ".out.jsonl.journal").write_text(json.dumps({"version": 2}) + "\n")
    with pytest.raises(UserError, match="newer release"):
        _take_up(out, seed=1)
    assert out.read_text() == "edited"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data prompts.jsonl", "--data needs --out"),
        ("--data prompts.jsonl --out out.csv", "must end in .jsonl"),
        ("--data prompts.jsonl --out prompts.jsonl", "is also read as --data"),
        ("--data prompts.txt --out out.jsonl", "Save one prompt a row"),
        ("--data empty.jsonl --out out.jsonl", "holds no prompt"),
        ("--data prompts.jsonl --out out.jsonl data.seq_length=3", "line 2: the prompt has 3 tokens"),
        ("--data beyond.jsonl --out out.jsonl", "the id 400 is beyond"),
        ("--data prompts.jsonl --out out.jsonl optim.lr=1", "optim.lr has no effect on `generate`"),
        ("--data prompts.jsonl --out out.jsonl data.pack=true", "data.pack has no effect"),
        ("--prompt a --out out.jsonl", "--out has no effect with --prompt"),
        ("--prompt a --temperature -1", "--temperature -1"),
        ("--prompt a --temperature 0 --top-p 0.5", "--top-p has no effect at temperature 0"),
        ("--prompt a --top-p 0.5 on_policy.top_p=0.6", "the same setting"),
        ("--prompt a parallel.tp=3", "parallel.tp"),
        ("--prompt=", "--prompt is empty"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(model, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "prompts.jsonl", alone([[5], [5, 6, 7]]))
    write_rows(tmp_path / "beyond.jsonl", alone([[400]]))
    write_rows(tmp_path / "empty.jsonl", [{"prompt": ""}])
    (tmp_path / "prompts.txt").write_text("What is a mill?\nWhy is the sea blue?\n")
    before = set(tmp_path.iterdir())
    assert generate.main([str(model), *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert set(tmp_path.iterdir()) == before
