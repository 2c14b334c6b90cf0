"""What the teacher reads, and which of its positions meets each of the student's."""

import itertools
import re

import numpy as np
import pytest
from tokenizers import normalizers

from nemo_kd.config.data import DataConfig
from nemo_kd.config.teachers import TeacherConfig
from nemo_kd.data import count_tokens, load_tokenizer, prepare_data
from nemo_kd.data.teacher.preparing import TeacherTokens
from nemo_kd.data.teacher.spelling import in_common
from nemo_kd.data.tokenizer import tokenizer_folder
from nemo_kd.errors import UserError
from nemo_kd.verification.texts import make_tokenizer
from tests.data.helpers import prose, store, turns

TURNS = "{% for turn in messages %}<turn>{{ turn.role[0] }}\nBODY<over>{% endfor %}"
TURNS += "{% if add_generation_prompt %}<turn>a\n{% endif %}"
THINKS = TURNS.replace("BODY", "{% if turn.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}{{ turn.content }}")
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS.replace(
    "BODY", "{{ turn.content }}"
)
ROW = {"prompt": "Why?", "completion": "the 12 cafés"}
HARD = "Ça coûte 1234,56 € 🙂‍↕️ 日本語\n\n    def f(x):\n\t\treturn x**2  # it's 2024\r\n e\u0301 \x04 done"


@pytest.fixture
def prepared(tmp_path):
    numbers = itertools.count()

    def saved(kind, template=None, normalizer=None):
        if "/" in kind:
            return tokenizer_folder(kind)
        tokenizer, folder = make_tokenizer(kind), tmp_path / str(next(numbers))
        tokenizer.chat_template = tokenizer.chat_template if template is None else template or None
        if normalizer:
            own = tokenizer.backend_tokenizer.normalizer
            steps = [getattr(normalizers, normalizer)(), *[own] * bool(own)]
            tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.save_pretrained(folder)
        return folder

    def prepared(rows, student="bytes", teacher="bytes", template=None, suffix=".jsonl", told=None, room=0, **keys):
        changed = keys.pop("normalizers", {})
        ours = saved(student, template if student == teacher else None, changed.get("student"))
        theirs = saved(teacher, template, changed.get("teacher"))
        own = {"system_prompt": told, "cross_tokenizer": student != teacher, "seq_length": keys.pop("length", None)}
        reader = TeacherTokens(
            config=TeacherConfig(path="t", **own),
            tokenizer_dir=theirs,
            vocab_size=count_tokens(theirs),
            positions=None,
            stop_tokens=(),
            student_stop_tokens=(),
        )
        path = store(tmp_path / f"{next(numbers)}{suffix}", rows)
        config = DataConfig(path=str(path), **{"seq_length": 128, "val_fraction": 0} | keys)
        sizes = {"vocab_size": count_tokens(ours), "answer_room": room, "seed": 0, "cache_dir": tmp_path}
        shared = theirs if student == teacher else None
        data = prepare_data(config, teacher_tokenizer=shared, student_tokenizer=ours, teachers={"": reader}, **sizes)
        return Sides(data, load_tokenizer(ours), load_tokenizer(theirs))

    return prepared


class Sides:
    def __init__(self, data, ours, theirs):
        self.data, self.side, self.ours, self.theirs = data, data.teacher_side, ours, theirs

    def columns(self, number=0):
        sample = self.data.sequences[number]
        return sample | self.side.columns(sample, self.data.sequences.frames(number), self.side.length)

    def read(self, number=0):
        """The teacher's text, up to the last token that counts, and without that."""
        columns = self.columns(number)
        return self.theirs.decode(columns["teacher_tokens"][: columns["teacher_loss_mask"].nonzero()[0][-1] + 1])

    def next_tokens(self, number=0):
        """For each counted position, the student's label, and the teacher's at the position that meets it."""
        columns = self.columns(number)
        pairs = zip(*(columns[name][columns["loss_mask"] > 0] for name in ("labels", "teacher_row")), strict=True)
        return [(label, None if row < 0 else columns["teacher_labels"][row]) for label, row in pairs]


@pytest.mark.parametrize(
    ("row", "template", "expected"),
    [
        (ROW, None, "<turn>s\nRule\n\nFact<done>\n<turn>u\nWhy?<done>\n<turn>a\nthe 12 cafés"),
        (
            ROW | {"system": "Own"},
            None,
            "<turn>s\nRule\n\nFact\n\nOwn<done>\n<turn>u\nWhy?<done>\n<turn>a\nthe 12 cafés",
        ),
        (ROW, NO_SYSTEM.replace("over", "done"), "<turn>u\nRule\n\nFact\n\nWhy?<done><turn>a\nthe 12 cafés"),
        (ROW, "", "Rule\n\nFact\n\nWhy?\nthe 12 cafés"),
        ({"prompt": "", "completion": "xy"}, "", "Rule\n\nFact\nxy"),
    ],
    ids=["a system turn", "before the row's own", "a template without one", "no template", "no prompt"],
)
def test_where_the_teachers_text_goes(prepared, row, template, expected):
    sides = prepared([row | {"teacher_context": "Fact"}], template=template, told="Rule")
    assert sides.read() == expected
    assert "Fact" not in sides.data.example() and "Rule" not in sides.data.example()
    assert all(ours == theirs for ours, theirs in sides.next_tokens())


@pytest.mark.parametrize(
    ("column", "suffix"),
    [
        ({"Teacher Context": "A\n\nB"}, ".csv"),
        ({"teacher_context": ["A", "B"]}, ".jsonl"),
        ({"TEACHER_CONTEXT": " A\n\nB "}, ".parquet"),
    ],
)
def test_the_column_as_users_save_it(prepared, column, suffix):
    assert prepared([ROW | column], suffix=suffix).read().startswith("<turn>s\nA\n\nB<done>")


@pytest.mark.parametrize(
    ("column", "system", "question"),
    [
        ({"Privileged Information": "Fact"}, "Fact", "Why?"),
        ({"privileged_info": {"answer": 12}}, '{"answer": 12}', "Why?"),
        ({"teacher_system_prompt": "Rule", "teacher_hints": ["A", "B"]}, "Rule\n\nA\n\nB", "Why?"),
        ({"teacher_prompt": "Why? Say: the cafés."}, None, "Why? Say: the cafés."),
        ({"teacher_messages": turns(("system", "Rule"), ("user", "So, Why?"))}, "Rule", "So, Why?"),
    ],
)
def test_other_tools_columns_are_for_the_teacher_alone(prepared, column, system, question):
    sides = prepared([ROW | column])
    opening = f"<turn>s\n{system}<done>\n" * bool(system)
    assert sides.read() == f"{opening}<turn>u\n{question}<done>\n<turn>a\nthe 12 cafés"
    assert sides.data.example() == prepared([ROW]).data.example()


@pytest.mark.parametrize("name", ["teacher_prompt", "teacher_notes", "privileged_solution"])
def test_a_column_that_could_be_meant_in_two_ways_is_refused(prepared, name):
    row = ROW | {name: "Think of the cafés.", "teacher_model": "big", "teacher_response": "the 12 cafés"}
    with pytest.raises(UserError, match=rf"data\.rename\.{name}=teacher_context"):
        prepared([row])
    assert prepared([row], rename={name: "teacher_context"}).read().startswith("<turn>s\nThink of the")


def test_an_empty_column_changes_nothing(prepared):
    plain, empty = (prepared([ROW | more]).data for more in ({}, {"teacher_context": " "}))
    assert empty.teacher_side is None and empty.fingerprint == plain.fingerprint
    assert (
        len({prepared([ROW | {"teacher_context": text}]).data.fingerprint for text in "ab"} | {plain.fingerprint}) == 3
    )


def test_every_packed_document_gets_the_prompt(prepared):
    sides = prepared([{"text": "ab"[: 1 + n % 2]} for n in range(200)], told="Rule", pack=True, seq_length=32)
    for number in range(len(sides.data.sequences)):
        assert all(ours == theirs for ours, theirs in sides.next_tokens(number))
    assert sides.read().startswith("Rule\n\naRule\n\nabRule")


def test_on_policy_the_teacher_reads_its_own_prompt_of_the_answer_that_the_student_reaches(prepared):
    turns = [{"role": role, "content": text} for text in ("x", "y", "z" * 40) for role in ("user", "assistant")]
    sides = prepared([{"messages": turns}], told="Rule", seq_length=32, accept_lost="length")
    (prompt,) = sides.data.sequences.prompts(0)
    assert sides.ours.decode(prompt.tokens).endswith("y<done>\n<turn>a\n")
    assert sides.theirs.decode(sides.side.prompt(prompt)) == "<turn>s\nRule<done>\n" + sides.ours.decode(prompt.tokens)


@pytest.mark.parametrize("seq_length", [128, 13], ids=["whole", "truncated"])
def test_an_answer_aligns_past_what_only_the_teachers_template_writes(prepared, seq_length):
    plain, thinking = (
        prepared([ROW], teacher="pieces", template=each, seq_length=seq_length, length=99, accept_lost="length")
        for each in (None, THINKS)
    )
    assert "</think>" in thinking.read()
    assert thinking.next_tokens() == plain.next_tokens()
    assert thinking.theirs.decode(thinking.next_tokens()[0][1]) == "the"


@pytest.mark.parametrize(("normalizer", "odd"), [("NFKC", "\ufb01"), ("NFD", "\u1ec7"), ("Lowercase", "Z")])
@pytest.mark.parametrize("side", ["student", "teacher"])
def test_an_answer_aligns_again_after_each_character_that_a_normalizer_changes(prepared, normalizer, odd, side):
    words = [f"word {number}," for number in range(150)]
    text = " ".join(word + odd * (number % 40 == 0) for number, word in enumerate(words))
    row = {"prompt": "why?", "completion": text}
    sides = prepared([row], teacher="pieces", seq_length=2048, normalizers={side: normalizer})
    plain = prepared([row | {"completion": " ".join(words)}], teacher="pieces", seq_length=2048)
    met, most = ([pair for pair in each.next_tokens() if pair[1] is not None] for each in (sides, plain))
    assert len(met) >= len(most) - 8 and set(met) <= set(most)


def test_reasoning_and_its_answer_align_between_each_templates_own_marks(prepared):
    shown = "{% if turn.thinking %}OPEN{{ turn.thinking }}CLOSE{% endif %}{{ turn.content }}"
    ours, theirs = (
        TURNS.replace("BODY", shown).replace("OPEN", a).replace("CLOSE", b) for a, b in ("()", ("[[\n", "\n]]\n"))
    )
    row = {
        "messages": [*turns(("user", "Why?")), {"role": "assistant", "content": "the 12", "thinking": "of the cafés"}]
    }
    sides = prepared([row], teacher="pieces", template=theirs, chat_template=ours.replace("over", "done"))
    met = sides.theirs.decode([theirs for _, theirs in sides.next_tokens() if theirs is not None])
    assert "of the caf" in met and "the 1" in met and not set("[]") & set(met)


@pytest.mark.parametrize("lost", [30, 300, 3000])
def test_two_texts_meet_again_after_a_long_difference(lost):
    first, dropped, second = (
        prose(count, seed).encode().decode("latin-1") for seed, count in enumerate((40, lost, 400))
    )
    ours, theirs = f"{first}({dropped.upper()}){second}[call", f"{first}{second}<call"
    for one, other in ((ours, theirs), (theirs, ours)):
        found = list(in_common(one, other))
        assert all(one[a : a + size] == other[b : b + size] for a, b, size in found)
        assert sum(size for _, _, size in found) >= len(first + second) - 48


def test_a_teachers_stop_token_that_ends_the_students_reasoning_stops_nothing(prepared):
    theirs = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<turn>{% endfor %}"
    ours = theirs.replace(
        "{{ turn.content }}<turn>", "{{ turn.thinking + '<turn>' if turn.thinking }}{{ turn.content }}<over>"
    )
    sides = prepared([ROW], student="pieces", template=theirs, chat_template=ours)
    assert sides.ours.convert_ids_to_tokens(sides.side.translation.stop_tokens) == ["<over>", "<end>"]


def test_what_goes_beyond_the_teachers_length_is_unaligned_with_a_warning(prepared, caplog):
    sides = prepared([{"text": "abcdefghijkl"}], teacher="pieces", length=6)
    assert [theirs is not None for _, theirs in sides.next_tokens()] == [True] * 5 + [False] * 7
    assert "Raise teacher.seq_length" in caplog.text


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([{"text": "a", "teacher_context": "b"}], {}, "line 1: teacher_context needs a prompt and an answer"),
        ([ROW | {"teacher_context": {"a": 1}}], {}, "teacher_context is .* must be text"),
        ([ROW | {"system": "Own"}], {"teacher": "pieces", "template": NO_SYSTEM}, "As the teacher reads it.*line 1"),
    ],
)
def test_a_row_that_the_teacher_cant_read_is_named(prepared, rows, keys, message):
    with pytest.raises(UserError, match=message):
        prepared(rows, **keys)


GPT2, SMOL, T5 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"


@pytest.mark.hub
@pytest.mark.parametrize(("student", "teacher"), [(GPT2, SMOL), (SMOL, GPT2), (GPT2, T5)])
def test_published_tokenizers_meet_only_after_the_same_text(prepared, student, teacher):
    """SmolLM2 lacks some bytes, and T5, a SentencePiece model with no fallback, lacks most."""
    sides = prepared([{"text": HARD}], student, teacher)
    columns, (ours, theirs) = sides.columns(), sides.side.translation.classes
    met = np.flatnonzero(columns["teacher_row"] >= 0)
    assert len(met) > 0.3 * columns["loss_mask"].sum() and " def f(x):" in sides.read()

    def kept(tokenizer, ids):
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return re.sub("[^a-zA-Z0-9]" if teacher == T5 else "\x04", "", text)

    for at in met:
        their_ids = columns["teacher_tokens"][: columns["teacher_row"][at] + 1]
        assert kept(sides.ours, columns["tokens"][: at + 1]) == kept(sides.theirs, their_ids)
    same_class = [ours[label] == theirs[own] for label, own in sides.next_tokens() if own is not None]
    assert np.mean(same_class) > 0.85
