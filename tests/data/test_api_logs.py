"""Logs of APIs are training data as they stand. In these texts, `|` opens a turn and `$` ends it."""

import json
import re

import pytest

from nemo_kd.errors import UserError
from tests.data.api_logs import ANSWER, APIS, SCHEMA, THOUGHT, TOOL, anthropic, batch, chat, gemini, responses
from tests.data.helpers import AGENT, jsonl, marked, store, turns

TOOLS = json.dumps([{"type": "function", "function": TOOL | {"parameters": SCHEMA}}])
ASKED = (
    f'|tools {TOOLS}$|system\nBe brief.$|user\nIs it in?$|assistant\n[TOOL_CALLS]tide {{"port": "Hull"}}$'
    '|tool\n{"level": "low"}$|assistant\n'
)
WHOLE, CUT = (f"{ASKED}⟦<think>{THOUGHT}</think>{ANSWER}{end}⟧" for end in ("$", ""))
ASK = turns(("user", "A tree?"))
OAK = "|user\nA tree?$|assistant\n⟦Oak$⟧"
LOGGERS = {
    "side by side": lambda request, reply: {"request": request, "response": reply, "latency": 0.4},
    "other names": lambda request, reply: {"input": request, "output": reply},
    "as text": lambda request, reply: {"req": json.dumps(request), "resp": json.dumps(reply)},
    "wrapped": lambda request, reply: {"id": 7, "call": {"kwargs": request, "returned": reply}},
    "reply inside": lambda request, reply: request | {"response": reply},
    "merged": lambda request, reply: reply | request,
}


def texts(data):
    return [text.replace("<|im_start|>", "|").replace("<|im_end|>", "$") for text in marked(data)]


def completion(*choices, **fields):
    listed = [
        {"message": {"role": "assistant", "content": text} | fields, "finish_reason": why} for text, why in choices
    ]
    return {"object": "chat.completion", "choices": listed}


@pytest.mark.parametrize("logger", LOGGERS)
@pytest.mark.parametrize("api", APIS)
def test_every_api_gives_the_same_example_however_it_was_logged(show, api, logger):
    result = show(LOGGERS[logger](*api()), LOGGERS[logger](*api(is_cut=True)), chat_template=AGENT)
    assert (result.texts, result.warnings) == ([WHOLE, CUT], "")


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".json"])
@pytest.mark.parametrize("api", APIS)
def test_a_log_may_be_a_table(show, api, suffix):
    result = show(
        LOGGERS["as text" if suffix == ".parquet" else "side by side"](*api()), suffix=suffix, chat_template=AGENT
    )
    assert (result.texts, result.warnings) == ([WHOLE], "")


def test_geminis_library_writes_other_names_and_nulls(show):
    def dumped(value):
        if not isinstance(value, dict):
            return list(map(dumped, value)) if isinstance(value, list) else value
        nulls = dict.fromkeys(
            ["text", "thought", "function_call", "inline_data"] if value.keys() & {"text", "functionCall"} else []
        )
        return nulls | {re.sub("[A-Z]", lambda m: "_" + m[0].lower(), key): dumped(each) for key, each in value.items()}

    request, reply = map(dumped, gemini())
    asked = {
        "model": "big",
        "contents": request.pop("contents"),
        "config": request | {"system_instruction": "Be brief."},
    }
    assert show({"request": asked, "response": reply}, chat_template=AGENT).texts == [WHOLE]


@pytest.mark.parametrize("how", ["folder", "list", "one file"])
@pytest.mark.parametrize("api", APIS)
def test_a_batchs_results_meet_its_requests(prepare, tmp_path, caplog, api, how):
    exchanges = [api(), (api()[0], None), api(is_cut=True), api()]
    requests, results = zip(*(batch(api, f"n{n}", *each) for n, each in enumerate(exchanges)), strict=True)
    results = results[2::-1]  # in any order, and the last never came
    files = [jsonl(tmp_path / "batch/requests.jsonl", requests), jsonl(tmp_path / "batch/answers.jsonl", results)]
    path = {"folder": tmp_path / "batch", "list": files, "one file": jsonl(tmp_path / "all.jsonl", results + requests)}
    assert texts(prepare(path[how], chat_template=AGENT, seq_length=1024)) == [WHOLE, CUT]
    assert "2 rows dropped for having no answer" in caplog.text


def test_a_batch_that_is_cached_is_not_joined_again(prepare, tmp_path, monkeypatch):
    path = jsonl(tmp_path / "all.jsonl", batch(chat, "n1", *chat()))
    first = prepare(path, chat_template=AGENT, seq_length=1024)
    monkeypatch.setattr("nemo_kd.data.corpus.building.joined_rows", lambda *_: pytest.fail("it was read again"))
    again = prepare(path, chat_template=AGENT, seq_length=1024)
    assert texts(again) == [WHOLE] and again.stop_token_ids == first.stop_token_ids


def test_results_need_their_own_requests(prepare, tmp_path):
    request, result = batch(chat, "n1", *chat())
    files = [jsonl(tmp_path / f"{name}.jsonl", [row]) for name, row in enumerate([request, result, request])]
    with pytest.raises(UserError, match=r"1\.jsonl, line 1: .*without its request.*data\.path=\[requests"):
        prepare(files[1])
    with pytest.raises(UserError, match=r"other\.jsonl, line 1' holds the result of the request 'n2'"):
        prepare([*files[:2], jsonl(tmp_path / "other.jsonl", [result | {"custom_id": "n2"}])])
    with pytest.raises(UserError, match=r"2\.jsonl, line 1: the id 'n1' is also that of .*0\.jsonl"):
        prepare(files, chat_template=AGENT)
    with pytest.raises(UserError, match="request begins as a request does, but is not valid JSON"):
        prepare(jsonl(tmp_path / "torn.jsonl", [{"request": '{"messages": [', "response": chat()[1]}]))
    with pytest.raises(UserError, match="reply without its request"):
        prepare(jsonl(tmp_path / "reply.jsonl", [chat()[1]]))


def test_batches_in_folders_of_their_own_may_share_ids(prepare, tmp_path):
    for name, is_cut in (("a", False), ("b", True)):
        for number, row in enumerate(batch(chat, "n1", *chat(is_cut))):
            jsonl(tmp_path / name / f"{number}.jsonl", [row])
    assert texts(prepare([tmp_path / "a", tmp_path / "b"], chat_template=AGENT, seq_length=1024)) == [WHOLE, CUT]


@pytest.mark.parametrize("api", APIS)
def test_a_request_alone_is_a_prompt(prepare, tmp_path, api):
    path = jsonl(tmp_path / "a.jsonl", batch(api, "n1", *api())[:1])
    example = prepare(path, chat_template=AGENT, seq_length=1024, answer_room=8).example()
    assert example.endswith('{"level": "low"}<|im_end|><|im_start|>assistant\n⟦the student\'s answer⟧')


def test_each_choice_is_an_example_and_a_refusal_is_an_answer(show):
    row = {"messages": ASK, "response": completion(("Oak", "stop"), ("El", "content_filter"))}
    refused = {"prompt": "A tree?", "response": completion((None, "stop"), refusal="No")}
    assert show(row, refused).texts == [OAK, OAK.replace("Oak$", "El"), OAK.replace("Oak", "No")]


def test_a_reply_answers_a_prompt_in_any_column(show):
    reply = completion(("Oak", "stop"))
    assert show({"asked": "A tree?", "raw": reply}, prompt_column="asked").texts == [OAK]
    assert show({"problem": "A tree?", "raw": reply}, {"request": "A tree?", "response": reply}).texts == [OAK] * 2


def test_an_answer_that_the_row_holds_already_is_trained_on_once(show):
    answered, reply = [*ASK, *turns(("assistant", "Oak"))], completion(("Oak", "length"))
    rows = [{"model": "big", "messages": answered, "response": reply}, {"messages": answered, "raw": reply}]
    rows.append({"prompt": "A tree?", "completion": "Oak", "raw": reply})
    assert show(*rows).texts == [OAK.replace("Oak$", "Oak")] * 3


def test_only_some_apis_continue_a_last_turn_of_the_assistants(show):
    request = {"model": "big", "messages": [*ASK, *turns(("assistant", "An"))]}
    continued = {"role": "assistant", "content": [{"type": "text", "text": " oak"}], "stop_reason": "end_turn"}
    rows = [{"request": request, "response": reply} for reply in (continued, completion((" oak", "stop")))]
    rows.append({"request": request | {"continue_final_message": True}, "response": rows[1]["response"]})
    joined = "|user\nA tree?$|assistant\nAn⟦ oak$⟧"
    assert show(*rows).texts == [joined, "|user\nA tree?$|assistant\nAn$|assistant\n⟦ oak$⟧", joined]


def test_calls_in_a_reply_count_with_the_words_before_them(show):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]}
    calls = [
        {"type": "function_call", "call_id": port, "name": "tide", "arguments": f'{{"at": "{port}"}}'} for port in "ab"
    ]
    used = [{"type": "tool_use", "id": port, "name": "tide", "input": {"at": port}} for port in "ab"]
    parts = [{"text": "Wait."}, *({"functionCall": {"name": "tide", "args": {"at": port}}} for port in "ab")]
    rows = [
        {"input": "Go", "output": [said, *calls]},
        {"messages": turns(("user", "Go"), ("assistant", [{"type": "text", "text": "Wait."}, *used]))},
        {"contents": [{"role": "user", "parts": [{"text": "Go"}]}, {"role": "model", "parts": parts}]},
    ]
    expected = '|user\nGo$|assistant\n⟦Wait.[TOOL_CALLS]tide {"at": "a"}[TOOL_CALLS]tide {"at": "b"}$⟧'
    assert show(*rows, chat_template=AGENT).texts == [expected] * 3


def test_half_of_a_call_is_left_out(show):
    half = [{"type": "function", "function": {"name": "tide", "arguments": '{"port": "Hu'}}]
    blocks = [{"type": "text", "text": "Oak"}, {"type": "tool_use", "id": "a", "name": "tide", "input": {}}]
    rows = [
        {"messages": [*ASK, {"role": "assistant", "content": "Oak", "tool_calls": half}], "finish_reason": "length"}
    ]
    rows.append({"messages": ASK, "response": {"role": "assistant", "content": blocks, "stop_reason": "max_tokens"}})
    assert show(*rows, chat_template=AGENT).texts == [OAK.replace("Oak$", "Oak")] * 2


def test_instructions_beside_plain_texts_are_the_system_prompt(show):
    assert show({"Instructions": "Be brief.", "input": "A tree?", "output": "Oak"}).texts == [
        "|system\nBe brief.$" + OAK
    ]


@pytest.mark.parametrize(
    ("api", "change", "name", "lost"),
    [
        (responses, lambda request, _: request.update(previous_response_id="resp_0"), "previous_response_id", "prompt"),
        (
            responses,
            lambda _, reply: reply["output"].insert(0, {"type": "web_search_call"}),
            "web_search_call",
            "tools",
        ),
        (anthropic, lambda _, reply: reply["content"].append({"type": "server_tool_use"}), "server_tool_use", "tools"),
        (gemini, lambda request, _: request.update(cachedContent="cachedContents/1"), "cachedContent", "prompt"),
    ],
)
def test_what_only_the_server_had_stops_the_run(show, api, change, name, lost):
    change(*(exchange := api()))
    with pytest.raises(UserError, match=rf"`{name}`.*data\.accept_lost={lost}"):
        show(LOGGERS["side by side"](*exchange), chat_template=AGENT)
    assert show(LOGGERS["side by side"](*exchange), chat_template=AGENT, accept_lost=lost).texts == [WHOLE]


NESTED = {"id": 1, "log": {"Talk": [*ASK, *turns(("assistant", "Oak"))], "q": "A tree?", "said": [{"a": "Oak"}]}}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    "keys",
    [
        {"messages_column": "log.talk"},
        {"prompt_column": "log.q", "completion_column": "log.said.0.a"},
        {"prompt_column": "log.talk[0].content", "completion_column": "log.said[-1].a"},
        {"rename": {"log": {"q": "prompt", "said.0.a": "completion"}}},
    ],
)
def test_keys_reach_into_a_column(show, keys, suffix):
    assert show(NESTED, suffix=suffix, **keys).texts == [OAK]


def test_plain_text_may_be_nested_too(show):
    assert show(NESTED, text_column="log.q").texts[0].startswith("<s>⟦A tree?</s>")


@pytest.mark.parametrize("column", ["request", "request.messages"])
def test_a_named_request_brings_its_system_prompt_and_tools(show, column):
    assert show(LOGGERS["side by side"](*anthropic()), messages_column=column, chat_template=AGENT).texts == [WHOLE]


def test_of_two_nested_conversations_the_user_chooses(show):
    row = {"teacher": {"messages": NESTED["log"]["Talk"]}, "student": {"messages": ASK}}
    with pytest.raises(UserError, match=r"both teacher and student.*data\.rename\.student=null"):
        show(row)
    assert show(row, rename={"student": None}).texts == show(row, messages_column="teacher.messages").texts == [OAK]


ANSWERED = [*ASK, *turns(("assistant", "Oak"))]
PAIR = {"prompt": "A tree?", "completion": "Oak"}


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"messages": ASK}, "response": completion(("Oak", "")), "answer": "42"},
        {"request": {"messages": ASK}, "response": completion(("Oak", None)), "text": "Oak"},
        {"prompt": "A tr…", "request": {"messages": ASK}, "response": completion(("Oak", "stop"))},
        {
            "contents": "A tree?",
            "response": {"candidates": [{"content": {"parts": [{"text": "Oak"}]}, "finishReason": 1}]},
        },
        {"messages": ASK, "reply": {"message": ANSWERED[1], "done_reason": "stop"}},
        {
            "input": {"messages": ASK},
            "preferred_output": ANSWERED[1:],
            "non_preferred_output": turns(("assistant", "Elm")),
        },
        {"messages": ANSWERED, "model": "big", "key": 1, "result": {"error": "the tests failed"}},
        {"custom_id": 1, "data": {"messages": ANSWERED}},
        {
            "messages": ANSWERED,
            "model": "big",
            "judge": completion(("9 of", "length")),
            "judge_finish_reason": "length",
        },
        {"conversation": ANSWERED, "model": "big", "input": "A tree?", "termination_reason": "max_steps"},
        PAIR | {"raw": completion(("Oak, I th", "length")), "finish_reason": "stop", "stop_reason": "Error"},
        PAIR | {"contents": "Oak", "model": "big", "is_privileged": "no", "teacher_prompt_id": "p1"},
        PAIR | {"key": 1, "result": {"passed": True}, "meta": {"question": "v2"}},
    ],
)
def test_other_columns_do_not_displace_the_exchange(show, row):
    result = show(row)
    assert result.texts == [OAK] and not result.data.teacher_side


@pytest.mark.parametrize(
    "text", ['{"error": "none"}', '{"choices": [{"message": "Go left"}]}', json.dumps({"messages": ASK})]
)
def test_a_text_that_is_json_stays_text(show, text):
    assert show({"input": text, "output": text}).texts == [f"|user\n{text}$|assistant\n⟦{text}$⟧"]
    assert show({"text": text}).texts[0].startswith(f"<s>⟦{text}</s>")


def test_between_a_reference_and_a_reply_the_user_chooses(show):
    row = {"question": "A tree?", "answer": "Elm", "response": completion(("Oak", "stop"))}
    with pytest.raises(UserError, match=r"data\.rename\.answer=null or data\.rename\.response=null"):
        show(row)
    assert (
        show(row, rename={"answer": None}).texts
        == show(row, prompt_column="question", completion_column="response").texts
        == [OAK]
    )
    assert show(row, rename={"response": None}).texts == [OAK.replace("Oak", "Elm")]


def test_a_nested_answer_ends_as_the_objects_around_it_say(show):
    row, keys = {"q": "A tree?", "out": completion(("Oak", "stop"), ("El", "length"))}, {"prompt_column": "q"}
    found = [show(row, completion_column=f"out.choices.{n}.message.content", **keys).texts for n in (0, 1)]
    assert found == [[OAK], [OAK.replace("Oak$", "El")]]


def test_a_reply_as_python_prints_it_and_an_image_in_a_result_are_refused(show):
    with pytest.raises(UserError, match="as Python prints it"):
        show({"prompt": "A tree?", "response": str(completion(("Oak", "stop")))}, suffix=".csv")
    request, reply = anthropic()
    request["messages"][-1]["content"][0]["content"].append({"type": "image", "source": {"data": "AAAA"}})
    with pytest.raises(UserError, match="Only text"):
        show({"request": request, "response": reply})


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_a_request_that_failed_may_be_sent_again(prepare, tmp_path, suffix):
    request, result = batch(chat, "n1", *chat())
    failed = result | {"response": None, "error": {"code": "batch_expired"}}
    files = [store(tmp_path / f"{name}{suffix}", [row]) for name, row in enumerate([request, failed, result])]
    assert texts(prepare(files, chat_template=AGENT, seq_length=1024)) == [WHOLE]


def test_rows_that_only_resemble_a_log_are_read_as_before(show):
    asked = {"question": "A tree?", "answer": "Oak"}
    rows = [asked | {"choices": [{"label": "A", "text": "Oak"}], "meta": {"prompt": "v2"}, "key": 1, "error": "none"}]
    rows.append({"key": "a", "q": "A tree?", "response": "Oak"})
    assert show(rows[0]).texts == show(rows[1], prompt_column="q", completion_column="response").texts == [OAK]
    assert f"⟦{json.dumps({'choices': ['a']})}$⟧" in show({"prompt": "a", "completion": '{"choices": ["a"]}'}).texts[0]


@pytest.mark.parametrize("api", APIS)
def test_a_reply_whose_json_is_cut_off_is_refused(show, api):
    request, reply = api()
    with pytest.raises(UserError, match="line 1: the answer begins as an API's reply does, but is not valid JSON"):
        show({"request": request, "response": json.dumps(reply)[:-40]}, chat_template=AGENT)


def test_an_answer_may_be_unfinished_json_of_its_own(show):
    answer = '{"id": "q7", "choices": ["oak", "ash'
    assert show({"prompt": "A tree?", "response": answer}).texts == [OAK.replace("Oak", answer)]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_a_logger_may_keep_only_the_text_of_the_reply(show, api, is_nested, suffix):
    request = api()[0]
    row = ({"request": request} if is_nested else request) | {"response": ANSWER}
    assert show(row, chat_template=AGENT, suffix=suffix).texts[0].endswith(f"|assistant\n⟦{ANSWER}$⟧")


@pytest.mark.parametrize("is_nested", [False, True])
def test_so_may_one_of_a_request_that_is_a_single_text(show, is_nested):
    request = {"model": "big", "input": "A tree?"}
    assert show(({"request": request} if is_nested else request) | {"response": "Oak"}).texts == [OAK]


def test_a_pair_keeps_its_own_answer_beside_a_models(show):
    assert show({"model": "big", "input": "A tree?", "output": "Oak", "response": "Ash"}).texts == [OAK]


@pytest.mark.parametrize("api", APIS)
def test_a_tables_settings_are_known_in_any_letter_case(show, api):
    request, reply = api()
    row = {f"{name.upper()} ": value for name, value in request.items()} | {"response": reply}
    result = show(row, chat_template=AGENT, suffix=".csv")
    assert (result.texts, result.warnings) == ([WHOLE], "")


@pytest.mark.parametrize(
    "row", [{"custom_id": "n1", "method": "POST"}, {"key": "n1", "error": "13"}, {"request": "Total", "response": ""}]
)
def test_a_logs_row_with_no_request_is_named_as_such(show, row):
    with pytest.raises(UserError, match="line 1: the row has the columns of an API's log, and no request that can be"):
        show(row)


@pytest.mark.parametrize("api", APIS)
def test_a_batchs_tables_may_have_a_title(prepare, tmp_path, api):
    files = [store(tmp_path / f"{name}.csv", [row]) for name, row in enumerate(batch(api, "n1", *api()))]
    for file in files:
        file.write_text("Exported on Monday\n\n" + file.read_text())
    assert texts(prepare(files, chat_template=AGENT, seq_length=1024)) == [WHOLE]
