"""Rows that are a prompt alone, and the prompt of every other row."""

import numpy as np
import pytest

from nemo_kd.config.data import DataConfig
from nemo_kd.data import load_tokenizer
from nemo_kd.data.corpus.encoding import Encoder
from nemo_kd.data.rows import Conversation
from nemo_kd.errors import UserError
from tests.data.helpers import (
    AGENT,
    CHATML,
    CUTS_REASONING,
    answers,
    by_id,
    call,
    counted,
    jsonl,
    numbered,
    prose,
    turns,
)
from tests.data.test_chat import CHAT, STYLES

RULE, ASK, OAK = turns(("system", "Be brief"), ("user", "A tree?"), ("assistant", "Oak"))
CALLED = [ASK, {"role": "assistant", "content": "", "tool_calls": [call("find", kind="tree")]}, *turns(("tool", "oak"))]
TOOLS = [{"type": "function", "function": {"name": "find"}}]


def prompts(samples):
    return [(prompt.tokens.tolist(), prompt.alone) for at in range(len(samples)) for prompt in samples.prompts(at)]


def unanswered(rows):
    return [row | {"labels": [-100] * len(row["input_ids"])} for row in rows]


def lists(samples):
    return [{name: values.tolist() for name, values in sample.items()} for sample in samples]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    ("row", "messages"),
    [
        *(({column: "A tree?"}, [ASK]) for column in ("prompt", "instruction", "input", "question", "problem")),
        ({"prompt": [RULE, ASK]}, [RULE, ASK]),
        ({"instruction": "Name", "input": "a tree", "context": "oaks"}, turns(("user", "Name\n\na tree\n\noaks"))),
        ({"question": "A tree?", "system": "Be brief", "history": [["A tree?", "Oak"]]}, [RULE, ASK, OAK, ASK]),
        ({"messages": [ASK]}, [ASK]),
        ({"messages": [ASK, OAK | {"content": ""}]}, [ASK]),
        ({"conversations": [{"from": "human", "value": "A tree?"}]}, [ASK]),
        ({"messages": CALLED, "tools": TOOLS}, CALLED),
        ({"prompt": "A tree?", "completion": ""}, [ASK]),
        ({"instruction": "A tree?", "input": "", "output": " "}, [ASK]),
    ],
)
def test_every_shape_gives_the_prompt_that_a_server_would_build(show, tokenizer, row, messages, suffix):
    result = show(row, suffix=suffix, answer_room=8, chat_template=AGENT)
    ids = tokenizer.apply_chat_template(
        messages, row.get("tools"), chat_template=AGENT, add_generation_prompt=True, return_dict=False
    )
    assert (prompts(result.data.sequences), result.warnings) == ([(ids, True)], "")
    assert result.data.prompts_alone and result.data.has_answers == (len(messages) > 2)
    assert tokenizer.convert_ids_to_tokens(result.data.stop_token_ids) == ["<|im_end|>", "</s>"]


@pytest.fixture
def encoded(tokenizer_dir):
    def encoded(template, messages, **keys):
        tokenizer, notices = load_tokenizer(tokenizer_dir), set()
        tokenizer.chat_template = template
        ids = Encoder(tokenizer, DataConfig(**keys)).prompt("row", Conversation(messages), notices)
        return ids, {notice for notice in notices if notice.kind != "stop"}  # which tells the export, and of no loss

    return encoded


@pytest.mark.parametrize("split_turns", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        AGENT,
        CUTS_REASONING,
        *(STYLES[name][0].replace("ANSWER", "{1}{2}".format(*STYLES[name])) for name in ("llama3", "mistral")),
    ],
    ids=["chatml", "agent", "cuts", "llama3", "mistral"],
)
def test_the_encoders_prompt_is_that_of_transformers(encoded, tokenizer, template, split_turns):
    ids = tokenizer.apply_chat_template(
        CHAT[:-1], chat_template=template, add_generation_prompt=True, return_dict=False
    )
    assert encoded(template, CHAT[:-1], split_turns=split_turns) == (ids, set())


def test_a_template_with_no_generation_prompt_still_opens_the_answer(encoded, tokenizer):
    ids = tokenizer.apply_chat_template([ASK], chat_template=CHATML, add_generation_prompt=True, return_dict=False)
    assert encoded(CHATML.partition("{% if add_gen")[0], [ASK])[0] == ids


def test_what_the_template_loses_of_a_prompt_is_noticed(encoded, show):
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    assert [notice.kind for notice in encoded(template, [RULE, ASK])[1]] == ["system"]
    with pytest.raises(UserError, match="1 row lost the system prompt"):
        show({"messages": [RULE, ASK]}, chat_template=template, answer_room=8)


@pytest.mark.parametrize("text", ["A tree?", "A tree?\n", "<s>A tree?[/INST]"])
def test_with_no_template_the_prompt_is_the_one_that_training_sees(encoded, show, tokenizer, text):
    ids, _ = encoded(None, turns(("user", text)))
    trained = show({"prompt": text, "completion": "Oak"}, chat_template="none").data
    assert tokenizer.decode(ids) == "<s>" + text.removeprefix("<s>") + "\n" * text.endswith("?")
    assert prompts(trained.sequences) == [(ids, False)]
    assert prompts(show({"prompt": text}, chat_template="none", answer_room=8).data.sequences) == [(ids, True)]


@pytest.mark.parametrize("split_turns", [False, True])
def test_earlier_answers_of_a_prompt_count_once(show, tokenizer, split_turns):
    data = show({"messages": [ASK, OAK, ASK]}, answer_room=8, split_turns=split_turns).data
    assert [text for sample in by_id(data) for text in answers(sample, tokenizer)] == ["Oak<|im_end|>"]
    assert prompts(data.sequences)[-1] == (
        tokenizer.apply_chat_template([ASK, OAK, ASK], add_generation_prompt=True, return_dict=False),
        True,
    )


def test_a_named_column_is_a_prompt_alone_whatever_else_the_row_has(show):
    result = show({"q": "A tree?", "text": "A tree?", "answer": "An oak is one."}, prompt_column="q", answer_room=8)
    assert result.data.example() == "<|im_start|>user\nA tree?<|im_end|>\n<|im_start|>assistant\n⟦the student's answer⟧"
    assert "text in the column `answer`" in result.warnings and "reads it" not in result.warnings


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            'prompt\nOak, elm?\n"Ash, or\nyew?"\nImage, text, sound\n',
            ["Oak, elm?", "Ash, or\nyew?", "Image, text, sound"],
        ),
        ("My prompts\n\nid;Prompt\n1;Oak?\n", ["Oak?"]),
        ("Question\n\nquestion,answer\nOak?,\n", ["Oak?"]),
    ],
)
def test_a_tables_header_is_found(prepare, tokenizer, tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content)
    ids = [
        tokenizer.apply_chat_template(turns(("user", text)), add_generation_prompt=True, return_dict=False)
        for text in expected
    ]
    assert prompts(prepare(tmp_path / "a.csv", answer_room=8).sequences) == [(each, True) for each in ids]


@pytest.mark.parametrize("template", [CHATML, "none"])
@pytest.mark.parametrize(
    "row", [{"prompt": "A tree?"}, {"question": "A tree?", "answer": None}, *unanswered(numbered([3]))]
)
def test_an_ordinary_run_drops_prompts_and_names_the_ways_on_if_nothing_is_left(show, row, template):
    with pytest.raises(UserError, match=r"prompts with no answers.*on_policy\.fraction=1.*nemo-kd generate TEACHER"):
        show(row, chat_template=template)
    result = show(row, {"messages": [ASK, OAK]}, chat_template=template)
    assert len(result.texts) == 1 and "1 row dropped for having no answer" in result.warnings
    assert result.data.has_answers and not result.data.prompts_alone


def test_answers_in_an_unknown_column_are_pointed_out(show):
    with pytest.raises(UserError, match=r"wasn't read \(target\), set data\.prompt_column and data\.completion_column"):
        show({"input": "A tree?", "target": "Oak"})
    assert (
        "data.rename.completion=answer reads it"
        in show({"question": "Who?", "completion": "He"}, answer_room=8).warnings
    )


@pytest.mark.parametrize("pack", [False, True])
def test_data_with_no_prompt_alone_is_the_same_whatever_the_room(prepare, tmp_path, pack):
    rows = [{"prompt": prose(3, seed), "completion": prose(4, seed)} for seed in range(20)]
    rows += [
        {"messages": [ASK, OAK | {"weight": 0}]},
        {"prompt": "A tree?", "completion": "Granite", "label": False},
        {"prompt": "", "completion": ""},
        {"input_ids": [5, 6, 1, 1], "labels": [-100, 6, -100, -100], "position_ids": [0, 1, 0, 1]},
    ]
    paths = [jsonl(tmp_path / "a.jsonl", rows), jsonl(tmp_path / "b.jsonl", [{"text": prose(200)}])]
    without, roomy = (prepare(paths, pack=pack, val_fraction=0.2, answer_room=room) for room in (0, 16))
    assert (roomy.fingerprint, roomy.training_fingerprint) == (without.fingerprint, without.training_fingerprint)
    assert lists(roomy.sequences) == lists(without.sequences) and not roomy.prompts_alone


def test_prompts_are_packed_with_room_for_their_answers(prepare, tmp_path):
    rows = unanswered(numbered([6] * 40))
    path, val_path = jsonl(tmp_path / "a.jsonl", rows[:30]), jsonl(tmp_path / "b.jsonl", rows[30:])
    keys = {"teacher": None, "seq_length": 32, "pack": True, "val_path": val_path, "val_max_tokens": 70}
    data = prepare(path, answer_room=10, **keys)
    assert [len(data.sequences.prompts(at)) for at in range(len(data.sequences))] == [2] * (15 + 2)
    for at, sample in enumerate(data.sequences):
        assert sample["tokens"][:12].tolist() == [id_ for prompt in data.sequences.prompts(at) for id_ in prompt.tokens]
    assert counted(data.sequences) == [] and not data.has_answers
    assert "30 prompts alone, with room for 300 tokens" in data.summary()
    wide = prepare(path, answer_room=1000, **keys)
    assert (len(wide.train.by_id), len(wide.val)) == (30, 2) and wide.training_fingerprint != data.training_fingerprint


def test_a_prompt_that_leaves_no_room_is_dropped(show):
    rows = unanswered(numbered([7, 8, 20]))
    result = show(*rows, seq_length=8, answer_room=4, accept_lost="length")
    assert prompts(result.data.sequences) == [(rows[0]["input_ids"], True)]
    assert "2 rows dropped, because the prompt leaves no room" in result.warnings and "truncated" not in result.warnings
    with pytest.raises(UserError, match=r"no room .* Raise data\.seq_length"):
        show(*rows, seq_length=7, answer_room=4)


def test_the_room_for_answers_counts_toward_the_size_of_validation(show, tmp_path):
    rows = unanswered(numbered([4] * 20))
    val_path = jsonl(tmp_path / "val.jsonl", rows[:10])
    assert show(*rows[10:], val_path=val_path, answer_room=100).warnings == ""
    assert "rests on only 990 tokens" in show(*rows[10:], val_path=val_path, answer_room=99).warnings


@pytest.mark.parametrize(
    ("mask", "length"),
    [
        ("00110011", 6),
        ("0011001100", 6),
        ("0111", 1),
        ("1101", 3),
        ("0011000001", 2),
        ("000000001", 8),
        ("111111111111", 2),
        ("11", 1),
    ],
)
def test_an_examples_prompt_is_what_precedes_its_last_counted_run(prepare, tmp_path, mask, length):
    ids = list(range(1, len(mask) + 1))
    path = jsonl(tmp_path / "a.jsonl", [{"input_ids": ids, "loss_mask": list(map(int, mask))}])
    (prompt,) = prepare(path, teacher=None, seq_length=8, accept_lost="length").sequences.prompts(0)
    assert (prompt.tokens.tolist(), prompt.tokens.dtype, prompt.alone) == (ids[:length], np.int64, False)


def test_a_conversations_prompt_ends_where_its_last_answer_begins(show, tokenizer):
    ids = tokenizer.apply_chat_template(CHAT[:-1], add_generation_prompt=True, return_dict=False)
    assert prompts(show({"messages": CHAT}).data.sequences) == [(ids, False)]


def test_rows_with_no_labels_are_called_text_when_the_student_writes(show):
    assert "Labels of -100 mark a prompt" in show(*numbered([9]), answer_room=8).summary
    assert "-100" not in show(*numbered([9])).summary


@pytest.mark.parametrize("pack", [False, True])
def test_the_prompt_of_plain_text_is_its_first_quarter(prepare, tmp_path, pack):
    path = jsonl(tmp_path / "a.jsonl", [{"text": prose(7, seed)} for seed in range(30)])
    data, lengths = prepare(path, pack=pack, seq_length=32), set()
    for sample, (ids, alone) in zip(by_id(data), prompts(data.sequences), strict=True):
        real = np.flatnonzero(sample["tokens"]).max() + 1
        real = 32 if real == 31 else real  # a last <s> has the id of padding
        restart = min(np.flatnonzero(sample["position_ids"] == 0)[1:], default=32)
        assert (ids, alone) == (sample["tokens"][: min(max(real // 4, 1), restart)].tolist(), False)
        lengths.add(len(ids))
    assert len(lengths) > 2 if pack else 8 in lengths
