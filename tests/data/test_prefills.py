"""Prompts that end with the first words of their answer, and prompts that hold their turns as JSON text."""

import json

import pytest

from nemo_kd.errors import UserError
from tests.data.helpers import AGENT, CUTS_REASONING, turns

ASK, BEGUN, REST = turns(("user", "A tree?"), ("assistant", "It must be an"), ("assistant", " oak"))
ASKED = "|user\nA tree?$|assistant\n"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK, BEGUN], "completion": " oak"},
        {"prompt": [ASK, BEGUN], "chosen": [REST], "rejected": turns(("assistant", " elm"))},
        {"prompt": [ASK, BEGUN], "completion": "It must be an oak"},
        {"messages": [ASK, BEGUN | {"prefix": True}, REST | {"prefix": False}]},
        {"messages": [ASK, BEGUN | {"partial": True}], "response": " oak"},
        {"messages": [ASK, BEGUN], "continue_final_message": True, "completion": [REST]},
    ],
)
@pytest.mark.parametrize("keys", [{}, {"split_turns": True}, {"suffix": ".csv"}])
def test_the_answer_goes_on_from_its_prefill(show, row, keys):
    result = show(row, **keys)
    assert (result.texts, result.warnings) == ([ASKED + "It must be an⟦ oak$⟧"], "")


def test_a_prompt_that_repeats_its_answer_is_no_prefill(show):
    assert show({"prompt": [ASK, BEGUN], "completion": [BEGUN]}).texts == [ASKED + "⟦It must be an$⟧"]


def test_a_whole_exchange_in_a_prompt_is_no_prefill(show):
    assert show({"prompt": [ASK, BEGUN], "chosen": [ASK, REST]}).texts == [f"{ASKED}It must be an${ASKED}⟦ oak$⟧"]
    transcript = json.dumps([ASK, BEGUN])
    assert show({"prompt": transcript, "completion": "safe"}).texts == [f"|user\n{transcript}$|assistant\n⟦safe$⟧"]


def test_a_prefill_needs_no_template_and_its_answer_may_be_cut_off(show):
    row = {"prompt": [ASK, BEGUN], "completion": " oak"}
    assert show(row, row | {"truncated": True}, chat_template="none").texts == [
        "<s>A tree?\nIt must be an⟦ oak</s>⟧",
        "<s>A tree?\nIt must be an⟦ oak⟧",
    ]


@pytest.mark.parametrize("template", [AGENT, CUTS_REASONING])
def test_a_prefill_may_open_the_reasoning(show, tokenizer, template):
    prompt = [ASK, BEGUN | {"content": "<think>Hm,"}]
    assert show({"prompt": prompt, "completion": " so</think>Oak"}, chat_template=template).texts == [
        ASKED + "<think>Hm,⟦ so</think>Oak$⟧"
    ]
    (alone,) = show({"prompt": prompt}, chat_template=template, answer_room=4).data.sequences.prompts(0)
    assert tokenizer.decode(alone.tokens).endswith("assistant\n<think>Hm,")


@pytest.mark.parametrize("completion", [{}, {"completion": ""}, {"completion": " oak"}])
def test_the_student_continues_it_on_policy(show, tokenizer, completion):
    (prompt,) = show({"prompt": [ASK, BEGUN]} | completion, answer_room=4).data.sequences.prompts(0)
    assert prompt.tokens.tolist() == tokenizer.apply_chat_template(
        [ASK, BEGUN], continue_final_message=True, return_dict=False
    )


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".hf", ".csv"])
def test_turns_as_json_text_are_turns_in_any_format(show, suffix):
    sharegpt = [{"from": "human", "value": "A tree?"}]
    rows = [{"question": json.dumps(sharegpt), "answer": " oak"}]
    rows.append({"question": json.dumps([ASK], indent=1), "answer": json.dumps(REST)})
    rows.append({"question": "A tree?", "answer": json.dumps([REST])})
    assert show(*rows, suffix=suffix).texts == [ASKED + "⟦ oak$⟧"] * 3


def test_json_that_is_asked_for_or_holds_no_turns_stays_text(show):
    person = json.dumps([{"role": "engineer", "content": "Ada"}])
    assert show(
        {"prompt": "Write a turn", "completion": json.dumps([ASK, REST])}, {"prompt": person, "completion": "a"}
    ).texts == [
        f"|user\nWrite a turn$|assistant\n⟦{json.dumps([ASK, REST])}$⟧",
        f"|user\n{person}$|assistant\n⟦a$⟧",
    ]
    with pytest.raises(UserError, match="as Python prints them"):
        show({"prompt": str([ASK]), "completion": "a"}, suffix=".parquet")
