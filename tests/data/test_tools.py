"""In these texts, `|` opens a turn and `$` ends it."""

import json

import pytest

from nemo_kd.errors import UserError
from tests.data.helpers import AGENT, CHATML, answers, call, turns

LOCK = {"name": "lock", "arguments": {"door": "shed"}}
AS_TEXT = LOCK | {"arguments": '{"door": "shed"}'}
TOOL = {"name": "lock", "description": "Locks a door"}


def openai(result="tool", **fields):
    first, *rest = turns(("user", "Go"), (result, "done"), ("assistant", "Locked"))
    return {"messages": [first, {"role": "assistant", "content": None, **fields}, *rest]}


def sharegpt(*calls, result="observation"):
    said = [("human", "Go"), *calls, (result, "done"), ("gpt", "Locked")]
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in said]}


SPELLINGS = {
    "object": openai(tool_calls=[{"type": "function", "function": LOCK}]),
    "text": openai(tool_calls=[{"id": "abcdefghi", "type": "function", "function": AS_TEXT}]),
    "flat": openai(tool_calls=[LOCK]),
    "args": openai(tool_calls=[{"name": "lock", "args": LOCK["arguments"]}]),
    "cell": openai(tool_calls=json.dumps([{"function": LOCK}])),
    "legacy": openai("function", function_call=AS_TEXT),
    "sharegpt": sharegpt(("function_call", json.dumps(LOCK))),
    "listed": sharegpt(("function_call", json.dumps([AS_TEXT]))),
    "tagged": sharegpt(("function_call", f"<tool_call>\n{json.dumps(LOCK)}\n</tool_call>")),
    "swift": sharegpt(("tool_call", json.dumps(LOCK)), result="tool_response"),
}
TEMPLATES = {
    "object": AGENT,
    "concatenates": AGENT.replace("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"),
    "prints": AGENT.replace("arguments | tojson", "arguments"),
    "flat": AGENT.replace("c.function.", "c."),
    "no_content": AGENT.replace("in m.tool_calls or []", "in (m.tool_calls if m.content is none else [])").replace(
        "{{ m.content }}", "{{ m.content or '' }}"
    ),
    "ids": AGENT.replace("[TOOL_CALLS]", "{{ raise_exception('id') if c.id | length != 9 }}[TOOL_CALLS]"),
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_spelling_of_a_call_suits_every_template(show, template):
    result = show(*SPELLINGS.values(), chat_template=TEMPLATES[template])
    expected = '|user\nGo$|assistant\n⟦[TOOL_CALLS]lock {"door": "shed"}$⟧|tool\ndone$|assistant\n⟦Locked$⟧'
    assert (result.texts, result.warnings) == ([expected] * len(SPELLINGS), "")


def test_arguments_that_a_template_wants_as_text_stay_as_they_were_written(show):
    row = openai(tool_calls=[{"function": LOCK | {"arguments": '{"door":"shed"}'}}])
    assert '⟦[TOOL_CALLS]lock {"door":"shed"}$⟧' in show(row, chat_template=TEMPLATES["concatenates"]).texts[0]


def test_call_turns_join_the_words_before_them(show):
    row = sharegpt(("gpt", "Wait."), *[("function_call", json.dumps(LOCK))] * 2)
    assert "⟦Wait." + '[TOOL_CALLS]lock {"door": "shed"}' * 2 + "$⟧" in show(row, chat_template=AGENT).texts[0]


def test_a_call_turn_that_cannot_become_a_call_is_trained_on_as_text(show):
    assert f"⟦{json.dumps(LOCK)}$⟧" in show(SPELLINGS["sharegpt"]).texts[0]
    result = show(sharegpt(("function_call", "lock(shed)")), chat_template=AGENT)
    assert "⟦lock(shed)$⟧" in result.texts[0] and "1 row with a function_call turn that is no JSON" in result.warnings


def test_what_a_template_drops_of_tools_is_named(show):
    with pytest.raises(UserError, match=r"data\.accept_lost=tools"):
        show(SPELLINGS["object"] | {"tools": [TOOL]})
    warnings = show(SPELLINGS["object"] | {"tools": [TOOL]}, accept_lost="tools").warnings
    assert "1 row lost a tool call" in warnings and "1 row lost the definitions in `tools`" in warnings
    row = openai(tool_calls=[call("wait", hours=7)])
    names_only = AGENT.replace(" {{ c.function.arguments | tojson }}", "")
    assert "1 row lost a part of a tool call" in show(row, chat_template=names_only).warnings


def test_a_result_inside_the_turn_that_called_does_not_count(show):
    template = (
        AGENT.replace("in messages %}", "in messages %}{% if m.role != 'tool' %}")
        .replace("<|im_end|>{% endfor %}", "<|im_end|>{% endif %}{% endfor %}")
        .replace("{% endfor %}<|im_end|>", "{% endfor %}{% if m.tool_calls %}<|eot_id|>RESULT{% endif %}<|im_end|>")
        .replace("RESULT", "{{ loop.nextitem.content if loop.nextitem }}")
    )
    row = openai(tool_calls=[call("post")], reasoning_content="Look.")
    row["messages"] += turns(("user", "Thanks"), ("assistant", "Welcome"))
    (text,) = show(row, chat_template=template).texts
    assert text.startswith("|user\nGo$|assistant\n⟦[TOOL_CALLS]post {}<|eot_id|>⟧done$|assistant\n⟦Locked$⟧")


@pytest.mark.parametrize(
    "tools", [{"tools": [{"function": TOOL}]}, {"tools": json.dumps([TOOL])}, {"functions": [TOOL]}]
)
def test_a_template_may_need_tools(show, tokenizer, tools):
    template = "{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}{% endfor %}" + CHATML
    result = show({"prompt": "Go", "completion": "Yes"} | tools, chat_template=template)
    assert (result.texts, result.warnings) == (["lock: Locks a door|user\nGo$|assistant\n⟦Yes$⟧"], "")
    assert tokenizer.decode(result.data.stop_token_ids[0]) == "<|im_end|>"


def test_a_result_may_be_data(show):
    row = openai(tool_calls=[LOCK])
    row["messages"][2]["content"] = {"locked": True}
    assert '|tool\n{"locked": true}$' in show(row, chat_template=AGENT).texts[0]


def schema(**properties):
    return [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]


@pytest.mark.container
@pytest.mark.parametrize("suffix", [".parquet", ".hf", ".hf.parquet", ".csv"])
def test_every_format_gives_the_tokens_of_json_lines(show, suffix):
    rows = [
        openai(tool_calls=[call("dim", room="hall")], content="") | {"tools": schema(room={"type": "string"})},
        openai(tool_calls=[call("wake", day="2024-07-26", hour=6)], content="", weight=1)
        | {"tools": schema(hour={"type": "integer"})},
        {"prompt": "a", "completion": "1.50"},
    ]
    result, expected = show(*rows, suffix=suffix, chat_template=AGENT), show(*rows, chat_template=AGENT)
    assert result.texts == expected.texts and not result.warnings and "null" not in "".join(result.texts)


def test_a_null_that_was_written_stays(show):
    rows = [openai(tool_calls=[call("dim", room=None)]), openai(tool_calls=[call("wake", hour=6)])]
    for suffix in (".jsonl", ".hf"):
        assert 'dim {"room": null}' in show(*rows, suffix=suffix, chat_template=AGENT).texts[0]


@pytest.mark.container
def test_json_columns_are_read_whatever_release_of_datasets_is_installed(prepare, show, tmp_path):
    import pyarrow

    chat = turns(("user", "a"), ("assistant", "b"))
    cells = pyarrow.array(map(json.dumps, chat), pyarrow.json_())
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], cells)})
    (folder := tmp_path / "saved").mkdir()
    with pyarrow.ipc.new_stream(folder / "data.arrow", table.schema) as file:
        file.write_table(table)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))
    features = {"messages": {"_type": "List", "feature": {"_type": "Json"}}}
    (folder / "dataset_info.json").write_text(json.dumps({"features": features}))
    assert prepare(folder, seq_length=1024).fingerprint == show({"messages": chat}).data.fingerprint


@pytest.mark.parametrize("data", [{"text": "Sunny", "degrees": 3}, [{"id": 1, "text": "A hit"}], [], {}])
def test_a_result_that_resembles_text_parts_stays_whole(show, data):
    row = openai(tool_calls=[LOCK])
    row["messages"][2]["content"] = data
    assert f"|tool\n{json.dumps(data)}$" in show(row, chat_template=AGENT).texts[0]


def test_an_answer_starts_where_generation_does_though_the_history_has_changed(show, tokenizer):
    """Like gpt-oss's: reasoning is a message of its own, shown only in the last turn, so `$` can't be a stop token."""
    template = (
        "{% for m in messages %}"
        "{% if m.thinking and loop.last %}<|im_start|>assistant to=self {{ m.thinking }}<|im_end|>{% endif %}"
        "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
        "<|im_start|>{{ m.role }} to={{ m.tool_calls[0].function.name if m.tool_calls else 'all ' + m.content }}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    )
    row = openai(tool_calls=[call("lock")], thinking="Hm")
    row["messages"][-1]["thinking"] = "Good"
    assert answers(show(row, chat_template=template).data.train[0], tokenizer) == [
        " to=lock<|im_end|></s>",
        " to=self Good<|im_end|><|im_start|>assistant to=all Locked<|im_end|></s>",
    ]


def test_openais_ids_are_shortened_for_a_template_that_takes_nine_characters(show):
    row = openai(tool_calls=[{"id": "call_0123456789abcdef", "function": LOCK}])
    row["messages"][2]["tool_call_id"] = "call_0123456789abcdef"
    template = (
        TEMPLATES["ids"]
        .replace("[TOOL_CALLS]", "#{{ c.id }}")
        .replace("{{ m.content }}", "{{ m.content }}{{ '#' + m.tool_call_id if m.tool_call_id }}")
    )
    _, one, other = show(row, chat_template=template).texts[0].split("#")
    assert one[:9] == other[:9] and one[:9].isalnum()


def test_hermes_rows_get_no_second_frame(show):
    template = AGENT.replace(
        "{{ m.content }}", "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}"
    )
    row = openai(tool_calls=[LOCK]) | {"tools": [TOOL], "system": "You have lock, with no parameters."}
    row["messages"][2]["content"] = "<tool_response>\ndone\n</tool_response>"
    result = show(row, chat_template=template)
    assert (
        "|tool\n<tool_response>done</tool_response>$" in result.texts[0] and "data.rename.tools=null" in result.warnings
    )
