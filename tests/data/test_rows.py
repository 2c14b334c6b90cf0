"""Rows as other tools write them. In these texts, `|` opens a turn and `$` ends it."""

import numpy as np
import pytest

from nemo_kd.errors import UserError
from tests.data.helpers import CHATML, by_id, jsonl, numbered, turns

ASK, GOOD, BAD = turns(("user", "A tree?"), ("assistant", "Oak"), ("assistant", "Granite"))
RULE = {"role": "system", "content": "Be brief"}
EXCHANGE = "|user\nA tree?$|assistant\n⟦Oak$⟧"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "A tree?", "chosen": "Oak", "rejected": "Granite"},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "A tree?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "tree", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"conversations": [{"from": "human", "value": "A tree?"}], "chosen": GOOD, "rejected": BAD},
        {"messages": [ASK, GOOD], "prompt": "A tree?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": [ASK], "completion": [ASK, GOOD], "rejected": "Granite"},
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_preference_rows_train_on_the_chosen_answer_once(show, row, suffix):
    result = show(row, suffix=suffix)
    assert (result.texts, result.warnings) == ([EXCHANGE], "") and "rejected" in result.summary


def test_a_named_answer_may_hold_the_whole_conversation(show):
    row = {"q": "A tree?", "a": [RULE, ASK, GOOD]}
    assert show(row, prompt_column="q", completion_column="a").texts == ["|system\nBe brief$" + EXCHANGE]
    echo = show({"prompt": "Name me a tree.", "completion": "Name me a tree. Oak"})
    assert "1 row with an answer in `completion` that begins with the whole prompt" in echo.warnings


def test_an_answer_that_is_labelled_bad_is_not_trained_on(show):
    rows = [{"prompt": [ASK], "completion": [turn], "label": turn is GOOD} for turn in (GOOD, BAD)]
    result = show(*rows)
    assert result.texts == [EXCHANGE] and "1 row not trained on, for having `label` false" in result.warnings
    assert len(show(*rows, rename={"label": None}).texts) == 2


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_one_label_of_0_stops_the_run_until_a_key_says_what_it_means(show, suffix):
    rows = [{"prompt": [ASK], "completion": [turn], "label": int(turn is GOOD)} for turn in [GOOD] * 200 + [BAD]]
    with pytest.raises(UserError, match=r"1 row with `label` 0.* data\.rename\.label=kto_tag leaves those rows out"):
        show(*rows, suffix=suffix)
    assert show(*rows, suffix=suffix, rename={"label": "kto_tag"}).texts == [EXCHANGE] * 200
    assert len(show(*rows, suffix=suffix, rename={"label": None}).texts) == 201


def test_rows_that_lose_their_images_stop_the_run(show):
    row = {"messages": [ASK, GOOD], "images": ["a.png"]}
    with pytest.raises(UserError, match=r"1 row lost the images or sound in the column `images`.*accept_lost=media"):
        show(row)
    assert show(row, accept_lost="media").texts == [EXCHANGE]


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"train": False}, {"training": "false"}, {"step_loss_mask": 0}, {"masked": True}]
)
def test_each_tools_flag_makes_a_turn_context(show, flag):
    result = show({"messages": [ASK, BAD | flag, ASK, GOOD]})
    assert (result.texts, result.warnings) == (["|user\nA tree?$|assistant\nGranite$" + EXCHANGE], "")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (GOOD | {"loss": False, "weight": 1}, "loss and weight disagree"),
        (GOOD | {"loss_scale": 0.5}, "the loss_scale 0.5"),
        (GOOD | {"train_detail": [{"begin_offset": 0}]}, "train_detail leaves out a part"),
        (GOOD | {"content": [{"type": "text", "text": "Oak", "train": False}]}, "leaves out a part"),
        (GOOD | {"content": [{"type": "image_url", "image_url": {}}]}, "no image"),
        ({"role": "assistant", "body": "Oak"}, "It needs `content`"),
    ],
)
def test_a_turn_that_cannot_be_honoured_is_refused(show, answer, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        show({"messages": [ASK, answer]})


@pytest.mark.parametrize(
    "answer",
    [
        {"content": [{"type": "text", "value": "Oak"}]},
        {"content": [{"type": "text", "content": "Oak"}]},
        {"content": [{"type": "output_text", "text": "Oak", "annotations": []}]},
        {"content": {"type": "text", "text": "Oak"}},
        {"content": ["O", "ak"]},
        {"parts": [{"text": "Oak"}]},
        {"text": "Oak"},
        {"Content": "Oak"},
    ],
)
def test_text_in_each_spelling(show, answer):
    result = show({"messages": [ASK, {"role": "assistant"} | answer]})
    assert (result.texts, result.warnings) == ([EXCHANGE], "")


def test_context_and_history_go_with_any_pair(show):
    row = {"question": "Who?", "context": ["The porter.", "The key."], "answer": "He", "history": [["A tree?", "Oak"]]}
    assert show(row).texts == [EXCHANGE + "|user\nWho?\n\nThe porter.\n\nThe key.$|assistant\n⟦He$⟧"]
    assert show(row, rename={"context": None, "history": None}).texts == ["|user\nWho?$|assistant\n⟦He$⟧"]


@pytest.mark.parametrize(
    ("row", "use"),
    [({"prompt": "a", "completion": "b"}, "context"), ({"messages": [ASK, GOOD]}, "system"), ({"text": "a"}, "text")],
)
def test_a_column_of_text_is_named_with_the_key_that_reads_it(show, row, use):
    row = row | {"id": 7, "source": "a book of old trees", "Excerpt": "It stands by the mill."}
    result = show(row, row)
    assert "2 rows with text in the column `Excerpt`" in result.warnings and "source" not in result.warnings
    assert f"data.rename.excerpt={use}" in result.warnings and "  not trained on: id, source\n" in result.summary
    mended = show(row, rename={"Excerpt": use})
    assert "It stands by the mill." in mended.texts[0] and not mended.warnings


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASK, GOOD | {"critique": "It could be longer."}]}, "text in a turn's `critique`"),
        ({"messages": [ASK, GOOD | {"value": "Elm"}]}, "1 row lost the second text of a turn"),
        ({"messages": [ASK | {"train": True}, GOOD]}, "a `train` that would count a turn other than"),
        ({"prompt": "", "completion": "Oak"}, "1 row with an empty prompt"),
        ({"prompt": "[INST] A tree? [/INST]", "completion": "Oak"}, "data.chat_template=none"),
        ({"messages": [ASK, GOOD], "loss_mask": [0, 1]}, "1 row with numbers in the column `loss_mask`"),
        ({"prompt": "Translate.", "completion": "b", "source": "The cat sat."}, "text in the column `source`"),
        ({"question": "Which?", "answer": "1", "choices": [3, 4]}, "`choices`, which is unused"),
        ({"question": "Who?", "answer": "He", "context": {"a": ["The porter."]}}, "write it into a turn"),
        ({"messages": [ASK, GOOD, ASK], "answer": "Elm"}, "data.rename.answer=completion"),
        ({"prompt": "Human: A tree?", "chosen": [ASK, GOOD]}, "1 row lost a prompt that differs"),
        ({"prompt": "a", "completion": "Oak</s>"}, "1 row with </s> inside a turn"),
        ({"text": "a b", "answer": "4"}, "1 row with text in the column `answer`"),
        ({"text": "a b", "x\x1b[2J": "clears the screen"}, r"`'x\x1b[2J'`"),
    ],
)
def test_what_is_passed_over_is_named_even_from_the_cache(show, prepare, tmp_path, row, message):
    result = show(row)
    assert message in result.warnings
    assert prepare(tmp_path / "0.jsonl", seq_length=1024).summary() == result.summary


def test_ever_new_columns_give_a_summary_of_bounded_length(show):
    result = show(*({"text": "a b", f"n{row}": 1} for row in range(1000)))
    assert len(result.summary) < 1000 and "more" in result.summary


def test_text_that_this_template_has_framed_already_gets_one_frame(show):
    row = {"prompt": "<|im_start|>user\nA tree?<|im_end|>\n<|im_start|>assistant\n", "completion": "Oak<|im_end|>\n"}
    result = show(row)
    assert (result.texts, result.warnings) == ([EXCHANGE], "")
    bare = show({"prompt": "[INST]A tree?[/INST]", "completion": "Oak</s>"}, chat_template="none")
    assert bare.texts == ["<s>[INST]A tree?[/INST]⟦Oak</s>⟧"]


def test_a_system_prompt_that_is_shown_only_before_an_answer_is_kept(show):
    template = CHATML.replace("in messages", "in messages if m.role != 'system'").replace(
        "m.content", "(messages[0].content + ': ' if loop.last and m.role == 'user' else '') + m.content"
    )
    result = show({"messages": [RULE, ASK, GOOD, ASK, GOOD]}, chat_template=template)
    assert (result.texts, result.warnings) == ([EXCHANGE + EXCHANGE.replace("A tree", "Be brief: A tree")], "")


@pytest.mark.parametrize(
    ("condition", "what", "message"),
    [
        ("m.role != 'system'", "system", "the system prompt"),
        ("m.role != 'user' or m == messages[-2]", "prompt", "a user's turn"),
        ("m.role != 'assistant' or m == messages[-1]", "answer", "an answer"),
    ],
)
def test_losing_a_turn_from_most_rows_stops_even_if_its_text_stands_elsewhere(show, condition, what, message):
    row = {"messages": [RULE, ASK, GOOD, *turns(("user", "Be brief. A tree? Oak"), ("assistant", "Elm"))]}
    template = CHATML.replace("in messages", f"in messages if {condition}")
    with pytest.raises(UserError, match=rf"1 row lost {message} to the chat template.* data\.accept_lost={what}"):
        show(row, chat_template=template)
    assert show(row, chat_template=template, accept_lost=[what]).texts[0].endswith("⟦Elm$⟧")


def test_a_template_that_cuts_text_short_is_noticed(show):
    row = {"prompt": "one two three four five six seven eight", "completion": "Oak"}
    assert (
        "1 row lost a part of a user's turn"
        in show(row, chat_template=CHATML.replace("content", "content[:30]")).warnings
    )


def test_a_columns_name_may_be_written_as_words(show):
    row = {"System Prompt": "Be brief", "Prompt": "A tree?", "Completion": "Oak"}
    assert show(row, suffix=".csv").texts == ["|system\nBe brief$" + EXCHANGE]


def test_a_second_system_prompt_is_not_dropped_silently(show):
    assert not show({"messages": [RULE, ASK, GOOD], "system": "Be brief"}).warnings
    with pytest.raises(UserError, match="1 row lost the system prompt in the column `system`"):
        show({"messages": [RULE, ASK, GOOD], "system": "Be kind"})


def test_a_developers_turn_and_content_in_parts_suit_templates_that_differ(show):
    template = CHATML.replace("in messages", "in messages if m.role != 'developer'")
    template = template.replace("m.content", "m.content | map(attribute='text') | select | join")
    result = show({"messages": [RULE | {"role": "developer"}, ASK, GOOD]}, chat_template=template)
    assert (result.texts, result.warnings) == (["|system\nBe brief$" + EXCHANGE], "")


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    "columns",
    [
        {"position_ids": [0, 1, 2, 0, 1, 2, 3]},
        {"seq_lengths": [3, 4], "document_ids": ["a", "b"], "sequence_id": 7},
        {"input_ids": [1, 2, 3, 4, 5, 6, 7, 0, 0], "input_pos": [0, 1, 2, 0, 1, 2, 3, 0, 0]},
        {"cu_seqlens": [0, 3, 7, -1]},
        {"seq_start_id": [0, 3]},
        {"attention_mask": [1, 1, 1, 2, 2, 2, 2]},
        {
            "input_ids": [0, 1, 2, 3, 4, 5, 6, 7],
            "attention_mask": [0] + [1] * 7,
            "position_ids": [0, 0, 1, 2, 0, 1, 2, 3],
        },
    ],
)
def test_a_row_that_was_packed_elsewhere_gives_its_examples_apart(prepare, tmp_path, columns, pack):
    packed = prepare(jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3, 4, 5, 6, 7]} | columns]), pack=pack)
    apart = prepare(jsonl(tmp_path / "b.jsonl", [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6, 7]}]), pack=pack)
    np.testing.assert_equal(by_id(packed), by_id(apart))


def test_a_tiny_held_out_set_is_warned_of(show):
    assert "Validation rests on only 3 tokens" in show(*numbered([4] * 9), val_fraction=0.001).warnings
    assert "Validation rests on only 0 tokens" in show(*numbered([4]) * 9, val_fraction=0.1).warnings
    assert not show(*numbered([1020] * 9), val_fraction=0.1).warnings


@pytest.mark.parametrize("context", [[128, 882], "train_42"])
def test_a_context_that_is_no_text_stays_out_of_the_prompt(show, context):
    result = show({"prompt": "A tree?", "response": "Oak", "context": context})
    assert result.texts == [EXCHANGE] and "context" in result.summary


def test_turns_that_python_printed_into_a_table_are_refused(show):
    with pytest.raises(UserError, match="chosen holds turns as Python prints them"):
        show({"prompt": "A tree?", "chosen": str([ASK, GOOD])}, suffix=".csv")


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_table_may_mix_shapes(show, suffix):
    rows = [{"instruction": "A tree?", answer: "Oak"} for answer in ("output", "response")]
    assert show(*rows, suffix=suffix).texts == [EXCHANGE] * 2


def test_a_frame_of_plain_text_is_recognised_too(show):
    template = "{{ bos_token }}{% for m in messages %}### {{ m.role }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
    row = {"prompt": "### user: A tree?\n### assistant:", "completion": "Oak"}
    assert show(row, chat_template=template).texts[0].count("###") == 2
