"""In these texts, `|` opens a turn and `$` ends it."""

import pytest

from nemo_kd.errors import UserError
from tests.data.helpers import AGENT, CHATML, CUTS_REASONING, turns

QUESTION = {"role": "user", "content": "Why?"}


def answered(content="So.", **fields):
    return {"messages": [QUESTION, {"role": "assistant", "content": content, **fields}]}


SPELLINGS = {
    "inline": answered("<think>Hm.</think>So."),
    "spaced": answered("<think>\nHm.\n</think>\n\nSo."),
    "unopened": answered("Hm.\n</think>\n\nSo."),
    **{name: answered(**{name: "Hm."}) for name in ("reasoning_content", "reasoning", "Thinking", "thought")},
    "twice": answered(reasoning="Hm.", reasoning_content="Hm."),
    "both": answered("<think>Hm.</think>So.", reasoning_content="Hm."),
    "padded": answered("<think>Hm.</think>So.", reasoning_content=""),
    "parts": answered([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]),
    "column": {"question": "Why?", "Complex_CoT": "Hm.", "response": "So."},
    "steps": answered() | {"thoughts": ["Hm."]},
    "beside_turns": answered() | {"reasoning": "Hm."},
}
OWN_FIELD = CHATML.replace("m.content", "('(' + m.thinking + ')' if m.thinking else '') + m.content")
CLOSES_IT_ITSELF = CUTS_REASONING.replace("+ '\\n' +", "+ ('\\n</think>' if m.role == 'assistant' else '\\n') +")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_reaches_the_field_that_the_template_reads(show, spelling):
    result = show(SPELLINGS[spelling], chat_template=OWN_FIELD)
    assert (result.texts, result.warnings) == (["|user\nWhy?$|assistant\n⟦(Hm.)So.$⟧"], "")


@pytest.mark.parametrize("template", [CUTS_REASONING, CLOSES_IT_ITSELF])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_template_that_cuts_reasoning_off_still_trains_on_it(show, spelling, template):
    result = show(SPELLINGS[spelling], chat_template=template)
    assert result.texts[0].replace("\n", "") == "|userWhy?$|assistant⟦<think>Hm.</think>So.$⟧" and not result.warnings


def test_a_template_that_knows_no_reasoning_stops_and_each_key_that_it_names_works(show):
    row = answered(reasoning_content="Hm.")
    with pytest.raises(UserError, match=r"1 row lost reasoning \(`reasoning_content`\).*line 1.*accept_lost=reasoning"):
        show(row)
    accepted = show(row, accept_lost="reasoning")
    assert accepted.texts[0].endswith("⟦So.$⟧") and "1 row lost reasoning" in accepted.warnings
    assert show(row, reasoning="inline").texts[0].endswith("⟦<think>\nHm.\n</think>\n\nSo.$⟧")
    for dropped in (row, SPELLINGS["spaced"]):
        result = show(dropped, reasoning="drop")
        assert (result.texts, result.warnings) == (accepted.texts, "")


def test_a_loss_from_one_row_in_a_hundred_only_warns(show):
    rows = [answered(), answered(thinking="Hm."), *[answered()] * 98]
    with pytest.raises(UserError, match=r"over 1% of the rows"):
        show(*rows[:99])
    result = show(*rows)
    assert "1 row lost reasoning (`thinking`)" in result.warnings and "line 2" in result.warnings
    assert "1 row lost reasoning (`thinking`)" in result.summary


def test_as_given_leaves_the_row_to_the_template(show, tokenizer):
    row, keys = SPELLINGS["spaced"], {"chat_template": CUTS_REASONING, "reasoning": "as_given"}
    with pytest.raises(UserError, match=r"1 row lost reasoning \(`<think>`\)"):
        show(row, **keys)
    ids = tokenizer.apply_chat_template(row["messages"], chat_template=CUTS_REASONING, return_dict=False)
    assert show(row, accept_lost=["reasoning"], **keys).data.train[0]["tokens"][: len(ids)].tolist() == ids


@pytest.mark.parametrize("label", ["on", "N/A", "arithmetic"])
def test_a_column_that_holds_a_label_is_no_reasoning(show, label):
    result = show(answered() | {"reasoning": label}, chat_template=AGENT)
    assert result.texts[0].endswith("⟦So.$⟧") and "not trained on: reasoning" in result.summary


TWO = {"messages": turns(("user", "a"), ("assistant", "One"), ("user", "b"), ("assistant", "Two"))}
TWO_THOUGHTS = {"messages": [turn | {"thinking": turn["content"][1:]} for turn in TWO["messages"]]}


@pytest.mark.parametrize("template", [AGENT, CUTS_REASONING])
def test_split_turns_trains_every_answer_on_its_reasoning(show, template):
    first, second = "|user\na$|assistant\n", "|user\nb$|assistant\n⟦<think>wo</think>Two$⟧"

    def texts(result):
        return [text.replace("<think>\n", "<think>").replace("\n</think>\n\n", "</think>") for text in result.texts]

    together = show(TWO_THOUGHTS, chat_template=template)
    assert texts(together) == [f"{first}⟦One$⟧{second}"]
    assert "1 row lost the reasoning of earlier turns" in together.warnings and "split_turns" in together.warnings
    apart = show(TWO_THOUGHTS, chat_template=template, split_turns=True)
    assert (texts(apart), apart.warnings) == ([f"{first}⟦<think>ne</think>One$⟧", f"{first}One${second}"], "")


def test_split_turns_keeps_together_what_the_template_leaves_as_it_was(show):
    assert show(TWO, split_turns=True).data.fingerprint == show(TWO).data.fingerprint


MODES = "{{ 'quick' if enable_thinking is false else 'slow' }}" + CHATML


def test_settings_reach_the_template_and_a_rows_own_win(show):
    rows = [answered(), answered() | {"chat_template_kwargs": {"enable_thinking": True}}]
    for suffix in (".jsonl", ".csv", ".parquet"):
        result = show(*rows, suffix=suffix, chat_template=MODES, chat_template_kwargs={"enable_thinking": False})
        assert [text.partition("|")[0] for text in result.texts] == ["quick", "slow"] and not result.warnings
    assert show(rows[0], chat_template=MODES).texts[0].startswith("slow")
    assert "1 row with `enable_thinking` in chat_template_kwargs" in show(rows[1]).warnings


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (answered(), {"chat_template_kwargs": {"enable_thinking": False}}),
        (answered(), {"chat_template_kwargs": {"messages": []}}),
        (answered(), {"rename": {"pasage": "context"}}),
        ({"text": "a b"}, {"split_turns": True}),
        ({"text": "a b"}, {"reasoning": "drop"}),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(show, row, keys):
    with pytest.raises(UserError, match=rf"data\.{next(iter(keys))}\S* has no effect"):
        show(row, **keys)


def test_a_second_copy_of_reasoning_is_no_loss(show):
    assert not show(SPELLINGS["twice"], chat_template=AGENT).warnings


def test_reasoning_in_a_column_of_another_name_stops_and_can_be_renamed(show):
    row = answered() | {"thinking_trajectories": ["Let me see."]}
    with pytest.raises(UserError, match=r"data\.rename\.thinking_trajectories=reasoning reads it"):
        show(row, chat_template=AGENT)
    assert (
        "⟦<think>Let me see." in show(row, chat_template=AGENT, rename={"thinking_trajectories": "reasoning"}).texts[0]
    )


def test_text_that_only_mentions_the_tag_or_comes_before_it(show):
    assert show(answered("Write </think> here."), chat_template=OWN_FIELD).texts[0].endswith("⟦Write </think> here.$⟧")
    assert show(answered("Sure! <think>Hm.</think>So."), reasoning="drop").texts[0].endswith("⟦Sure! So.$⟧")


def test_a_flag_that_the_template_takes_out_of_the_system_prompt_is_no_loss(show):
    template = CHATML.replace("m.content", "m.content.replace('/no_think', '').rstrip()")
    assert not show(answered() | {"system": "Be brief. /no_think"}, chat_template=template).warnings
