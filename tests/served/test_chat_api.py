"""`generate` through a chat API."""

import itertools
import json
import re
import threading
import time

import pytest

from nemo_kd import generate
from tests.generation.helpers import read_rows, write_rows
from tests.served.stand_in import Refused, StandIn

KEY = "sk-0123456789abcdef"
CALL = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": '{"at": "sea"}'}}


def completion(reason="stop", **message):
    choice = {"message": {"role": "assistant", "refusal": None} | message, "finish_reason": reason}
    return {"choices": [choice], "usage": {"completion_tokens": 3}}


def echo(body):
    return completion(content=f"{body['messages'][-1]['content']} by {body.get('seed')}")


@pytest.fixture
def api():
    with StandIn(chat=echo) as server:
        yield server


@pytest.fixture
def run(api, tmp_path):
    def run(rows, *more, status=0, out="out.jsonl"):
        data = write_rows(tmp_path / "prompts.jsonl", rows)
        assert generate.main([api.url, "--data", str(data), "--out", str(tmp_path / out), *more]) == status
        return None if status else read_rows(tmp_path / out)

    return run


def prompts(count):
    return [{"prompt": f"question {number}", "topic": number} for number in range(count)]


def sent(api):
    return [body for path, body in api.requests if body and body["messages"][-1]["content"] != "Hello"]


def test_reasoning_calls_and_cut_offs_are_kept(api, run):
    replies = {
        "Hello": completion(content="Hi"),
        "think": completion(content="4", reasoning="2 and 2"),
        "call": completion("tool_calls", content=None, tool_calls=[CALL]),
        "long": completion("length", content=None, reasoning_content="Well"),
        "filter": completion("content_filter", content=[{"type": "text", "text": "It"}]),
    }
    api.chat = lambda body: replies[body["messages"][-1]["content"]]
    rows = run([*({"prompt": name} for name in list(replies)[1:]), {"prompt": "", "id": 7}])
    assert [(row["messages"][1], row["truncated"]) for row in rows[:4]] == [
        ({"role": "assistant", "content": "4", "reasoning_content": "2 and 2"}, False),
        ({"role": "assistant", "content": "", "tool_calls": [CALL]}, False),
        ({"role": "assistant", "content": "", "reasoning_content": "Well"}, True),
        ({"role": "assistant", "content": "It"}, True),
    ]
    assert rows[4] == {"messages": [], "id": 7, "kept_columns": ["id"]}


def test_a_conversation_is_sent_as_apis_want_it(api, run):
    tool = {"name": "look", "parameters": {"type": "object"}}
    turns = [
        {"from": "human", "value": "Where?"},
        {"from": "function_call", "value": '{"name": "look", "arguments": {"at": "sea"}}'},
        {"from": "observation", "value": "blue"},
        {"from": "gpt", "value": "The old answer"},
    ]
    keys = ["teacher.system_prompt=Be brief.", "data.chat_template_kwargs.enable_thinking=false", "--top-p", "0.9"]
    (row,) = run([{"conversations": turns, "tools": [tool], "teacher_context": "It is day."}], *keys)
    (body,) = sent(api)
    assert body.pop("messages") == [
        {"role": "system", "content": "Be brief.\n\nIt is day."},
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL | {"id": "call00200"}]},
        {"role": "tool", "content": "blue", "tool_call_id": "call00200"},
    ]
    assert body == {
        **{"model": "tiny", "max_tokens": 256, "temperature": 1, "top_p": 0.9, "seed": body["seed"]},
        **{"tools": [{"type": "function", "function": tool}], "chat_template_kwargs": {"enable_thinking": False}},
    }
    assert "Be brief" not in json.dumps(row) and row["teacher_context"] == "It is day."
    assert row["reference"] == "The old answer" and row["messages"][-1]["content"].startswith("blue by")


def test_many_are_asked_at_once_and_the_rows_keep_their_order(api, run):
    together = threading.Barrier(8, timeout=20)

    def late(body):
        if body["messages"][0]["content"] != "Hello":
            time.sleep(0.01 * together.wait())
        return echo(body)

    api.chat = late
    rows = run(prompts(16), "--batch-size", "8")
    assert [row["topic"] for row in rows] == list(range(16))
    assert all(row["messages"][1]["content"].startswith(f"question {row['topic']} by") for row in rows)
    assert len({body["seed"] for body in sent(api)}) == 16


def test_faults_change_nothing_and_a_stopped_job_goes_on(api, run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NEMO_KD_TEACHER_KEY", KEY)
    expected, faults = run(prompts(12), out="first.jsonl"), itertools.cycle([429, None, "drop", None, "half", None])
    api.fault = lambda path, body: 503 if body and body["messages"][0]["content"] == "question 7" else next(faults)
    run(prompts(12), "--batch-size", "1", "teacher.wait_minutes=0.02", status=1)
    message = capsys.readouterr().err
    assert "status 503" in message and "The answers so far are saved" in message
    api.fault, api.requests = lambda *_: None, []
    assert run(prompts(12)) == expected
    assert {body["messages"][0]["content"] for body in sent(api)} == {f"question {number}" for number in range(7, 12)}
    assert KEY not in message and not any(KEY in file.read_text() for file in tmp_path.iterdir())
    run(prompts(12), "teacher.system_prompt=Shout.", status=2)
    assert "was written with another system prompt" in capsys.readouterr().err


def test_a_rate_limit_holds_for_every_request(api, run):
    arrivals = []

    def limited(path, body):
        arrivals.append(time.monotonic())
        return 429 if len(arrivals) == 3 else None

    api.fault, api.retry_after, api.seconds = limited, "0.5", 0.05
    assert len(run(prompts(8), "--batch-size", "2")) == 8
    # The other connection may have begun one more before the limit was known.
    assert sum(arrivals[2] < each < arrivals[2] + 0.5 for each in arrivals) <= 2


def test_the_fields_that_an_api_names_are_changed(api, run):
    def strict(body):
        for field in {"max_tokens", "seed", "top_p"} & set(body):
            raise Refused(
                f"Unsupported parameter: '{field}'." + " Use 'max_completion_tokens'." * (field == "max_tokens")
            )
        return echo(body)

    api.chat = strict
    run(prompts(1), "--max-new-tokens", "9")
    assert sent(api)[0].keys() == {"model", "messages", "temperature", "max_completion_tokens"}
    run(prompts(1), "--top-p", "0.5", out="other.jsonl", status=1)


@pytest.mark.parametrize("fault", [400, 403, 500, {"choices": []}, {"choices": [{"finish_reason": "content_filter"}]}])
def test_a_prompt_that_is_refused_keeps_its_row(api, run, capsys, fault):
    def picky(body):
        if body["messages"][0]["content"] != "question 1":
            return echo(body)
        if isinstance(fault, int):
            raise Refused("The prompt is too long", fault)
        return fault

    api.chat = picky
    assert [len(row["messages"]) for row in run(prompts(3))] == [2, 1, 2]
    assert re.search(r"refused 1 row, kept with no answer\. The first is .*, line 2: ", capsys.readouterr().err)


def test_an_account_that_runs_empty_stops_the_job(api, run, capsys):
    def paid(body):
        if len(api.requests) > 3:
            raise Refused("Your balance is too low")
        return echo(body)

    api.chat = paid
    run(prompts(4), "--batch-size", "1", status=1)
    assert "Your balance is too low" in capsys.readouterr().err


def test_a_mistake_of_the_whole_job_saves_nothing_and_shows_no_system_prompt(api, run, capsys):
    def repeating(body):
        if body["messages"][0]["role"] == "system" or body["max_tokens"] > 300:
            raise Refused(f"Not valid: {body}")
        return echo(body)

    api.chat, rows = repeating, [{"system": "Be kind", "prompt": f"question {number}"} for number in range(3)]
    run(prompts(3), "--max-new-tokens", "301", status=1)
    run(prompts(3), "teacher.system_prompt=SECRET", status=1)
    run(rows, status=2)
    message = capsys.readouterr().err
    assert "SECRET" not in message and "trial with the system prompt" in message and "answered none" in message
    assert len(run(prompts(3))) == 3


def test_one_prompt_is_printed(api, capsys):
    api.chat = lambda _: completion("length", content="Hi", reasoning_content="Hm")
    assert generate.main([api.url, "--prompt", "Hi"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "<think>Hm</think>\nHi\n" and "raise --max-new-tokens" in printed.err


@pytest.mark.parametrize(
    ("row", "key", "message"),
    [
        ({"input_ids": [1, 2]}, "seed=1", "line 1 is input_ids, and a chat API takes only prompts"),
        ({"text": "Once"}, "seed=1", "a chat API takes only prompts"),
        ({"prompt": "a", "documents": [{"text": "b"}]}, "seed=1", "which an API may ignore"),
        ({"prompt": "a"}, "parallel.tp=2", "parallel.tp has no effect on a model behind an API"),
        ({"prompt": "a"}, "teacher.top_k=2", "teacher.top_k has no effect on `generate`"),
    ],
)
def test_what_an_api_cannot_take_is_refused(run, capsys, row, key, message):
    run([row], key, status=2)
    assert message in capsys.readouterr().err
