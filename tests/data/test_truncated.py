"""Answers that were cut off. In these texts, `|` opens a turn and `$` ends it."""

import pytest

from nemo_kd.errors import UserError
from tests.data.helpers import AGENT, CHATML, CUTS_REASONING, answers, call, turns
from tests.data.test_chat import CHAT, STYLES, stopping

ASK, OAK, CUT = turns(("user", "A tree?"), ("assistant", "Oak"), ("assistant", "An o"))
ASKED = "|user\nA tree?$|assistant\n"


@pytest.mark.parametrize("tags", ["{0}{1}", "{2}{0}{1}{3}", "{2}{0}{3}{1}"], ids=["none", "around_end", "before_end"])
@pytest.mark.parametrize("style", STYLES)
def test_the_example_ends_with_the_answers_text(show, tokenizer, style, tags):
    frame, content, end = STYLES[style]
    template = frame.replace("ANSWER", tags.format(content, end, "{% generation %}", "{% endgeneration %}"))
    messages = [*CHAT[:-1], CUT]
    result = show({"messages": messages, "truncated": True}, chat_template=template)
    ids = tokenizer.apply_chat_template(
        messages, chat_template=template, continue_final_message=True, return_dict=False
    )
    assert result.data.train[0]["tokens"].tolist() == ids + [0] * (1024 - len(ids))
    assert (answers(result.data.train[0], tokenizer), result.warnings) == (["assistant" + stopping(end), "An o"], "")


def test_with_no_template_there_is_no_end_token_either(show):
    rows = [{"messages": [ASK, CUT], "truncated": flag} for flag in (True, False)]
    assert show(*rows, chat_template="none").texts == ["<s>A tree?\n⟦An o⟧", "<s>A tree?\n⟦An o</s>⟧"]


@pytest.mark.parametrize(
    ("yes", "no"), [(True, False), (True, None), ("TRUE", "FALSE"), (1, 0), (1.0, 0.0), ("t", "f"), ("Yes", "No")]
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_the_flag_is_read_in_any_spelling(show, yes, no, suffix):
    rows = [{"prompt": "A tree?", "completion": "An o", "Truncated": yes}, {"prompt": "A tree?", "completion": "Oak"}]
    result = show(rows[0], rows[1] | ({} if no is None else {"Truncated": no}), suffix=suffix)
    assert (result.texts, result.warnings) == ([ASKED + "⟦An o⟧", ASKED + "⟦Oak$⟧"], "")
    assert "Truncated" not in result.summary


@pytest.mark.parametrize(
    ("column", "cut", "whole"),
    [
        ("finish_reason", "length", "stop"),
        ("Finish Reason", "content_filter", "tool_calls"),
        ("finishReason", "MAX_TOKENS", "STOP"),
        ("finish_reason", "FinishReason.SAFETY", "FinishReason.FINISH_REASON_UNSPECIFIED"),
        ("stop_reason", "model_context_window_exceeded", "end_turn"),
        ("stopReason", "max_tokens", "stop_sequence"),
        ("done_reason", "length", None),
        ("finish_reason", {"type": "length", "length": 2}, {"type": "stop"}),
        ("finish_reasons", ["length"], ["stop"]),
        ("incomplete_details", {"reason": "max_output_tokens"}, None),
        ("response_metadata", {"finish_reason": "length"}, {"finish_reason": "stop"}),
        ("metadata", {"truncated": True}, {"truncated": False}),
        ("generation_info", [{"finish_reason": "length"}], []),
        ("completionReason", "LENGTH", "FINISH"),
        ("stop_type", "limit", "word"),
        ("is_truncated", True, False),
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_each_servers_reason_is_read(show, column, cut, whole, suffix):
    rows = [{"messages": [ASK, CUT], column: cut}, {"messages": [ASK, OAK], column: whole}]
    rows += [{"messages": [ASK, CUT | {column: cut}]}, {"messages": [ASK, OAK | {column: whole}]}]
    result = show(*rows, suffix=suffix)
    assert (result.texts, result.warnings) == ([ASKED + "⟦An o⟧", ASKED + "⟦Oak$⟧"] * 2, "")


@pytest.mark.parametrize("stop", [128009, "</answer>", "\n\nQ:"])
def test_a_stop_string_ends_an_answer(show, stop):
    assert show({"messages": [ASK, OAK], "stop_reason": stop}).texts == [ASKED + "⟦Oak$⟧"]


@pytest.mark.parametrize("reason", ["eaten", 2, ["stop", "length"]])
def test_a_reason_that_could_mean_either_is_refused(show, reason):
    with pytest.raises(UserError, match=r"line 1: finish_reason is .*data\.rename\.finish_reason=null"):
        show(row := {"messages": [ASK, OAK], "finish_reason": reason})
    assert show(row, rename={"finish_reason": None}).texts == [ASKED + "⟦Oak$⟧"]


def test_half_a_character_is_not_trained_on(show):
    assert show({"messages": [ASK, CUT | {"content": "An o\ufffd"}], "truncated": True}).texts == [ASKED + "⟦An o⟧"]


def test_ids_stay_as_they_are(show):
    result = show({"input_ids": [20, 21, 22], "labels": [-100, 21, 22], "truncated": True})
    assert result.data.train[0]["tokens"][:4].tolist() == [20, 21, 22, 0] and "truncated" not in result.summary


@pytest.mark.parametrize("split_turns", [False, True])
def test_earlier_answers_keep_their_end(show, split_turns):
    result = show({"messages": [ASK, OAK, ASK, CUT], "truncated": True}, split_turns=split_turns)
    assert result.texts == [ASKED + "⟦Oak$⟧" + ASKED + "⟦An o⟧"]


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        (AGENT, {"content": "<think>Hm, an"}, "<think>Hm, an"),
        (AGENT, {"content": "", "reasoning_content": "Hm, an"}, "<think>Hm, an"),
        (AGENT, {"content": "An o", "reasoning_content": "Hm."}, "<think>Hm.</think>An o"),
        (CUTS_REASONING, {"content": "<think>\nHm, an"}, "<think>\nHm, an"),
        (CHATML, {"content": "<think>\nHm, an"}, "<think>\nHm, an"),
        (AGENT, {"content": "", "tool_calls": [call("find", n=1)]}, '[TOOL_CALLS]find {"n": 1}'),
    ],
)
def test_reasoning_and_calls_are_not_closed(show, template, answer, expected):
    result = show({"messages": [ASK, CUT | answer], "truncated": True}, chat_template=template)
    assert (result.texts, result.warnings) == ([f"{ASKED}⟦{expected}⟧"], "")
