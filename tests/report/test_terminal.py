"""Samples in columns."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_kd.runs.samples import Column, Comparison, side_by_side

SHORT = Comparison(
    "Why?\n", [Column("teacher", "Because it is so, and always was.", True), Column("now", "因为e\u0301")]
)


def test_answers_stand_side_by_side():
    assert side_by_side(SHORT._replace(answers=SHORT.answers[::-1]), 51).splitlines() == [
        "─" * 51,
        "prompt: Why?↵",
        "",
        "now:                     │ teacher:",
        "因为e\u0301                    │ Because it is so, and",
        "                         │ always was.",
        "                         │ [cut off]",
    ]


def test_answers_are_stacked_where_it_is_narrow():
    lines = side_by_side(SHORT, 50).splitlines()
    assert lines[3:] == ["teacher:", "Because it is so, and always was.", "[cut off]", "", "now:", "因为e\u0301"]


def test_a_long_prompt_keeps_its_end_and_a_long_answer_its_start():
    text = "START " + "word\n" * 5000 + " END"
    prompt, answer = side_by_side(Comparison(text, [Column("now", text)]), 80).split("\n\n")
    assert "[…]" in prompt and prompt.endswith("END") and "START" not in prompt
    assert "START" in answer and answer.endswith("[…]") and len((prompt + answer).splitlines()) < 15


@pytest.mark.parametrize("character", "\x1b\r\x07\x08\x00\x7f\x9b\u202e\u2028\ud800", ids=ascii)
def test_control_characters_are_spelled_out(character):
    shown = side_by_side(Comparison(f"{character}[2J", [Column("now", f"{character}[2J")]), 80)
    assert character not in shown and shown.count(ascii(character)[1:-1] + "[2J") == 2


@given(st.lists(st.text("ab \n\t\x1b字", max_size=200), min_size=2, max_size=4), st.integers(10, 200))
def test_every_line_fits(texts, width):
    shown = side_by_side(Comparison(texts[0], [Column("student now", text, True) for text in texts[1:]]), width)
    cells = [len(line) + sum(unicodedata.east_asian_width(each) == "W" for each in line) for line in shown.split("\n")]
    assert max(cells) == width
