"""The built-in scores, and the intervals around their means."""

import numpy as np
import pytest

from nemo_kd.scoring import built_in
from nemo_kd.scoring.scores import mean_of, share_of


@pytest.mark.parametrize(
    ("name", "answer", "reference", "expected"),
    [
        ("exact", " Paris\n", "Paris ", True),
        ("exact", "paris", "Paris", False),
        ("exact", "Paris.", "Paris", False),
        ("exact", "42", 42, True),
        ("exact", "true", True, True),
        ("exact", "Köln", ["Cologne", "Köln"], True),
        ("exact", "", " ", None),
        ("contains", "It is in Paris, France", " Paris", True),
        ("contains", "Par", "Paris", False),
        ("contains", "anything", "", None),
        ("json", '{"b": [1.0, 2], "a": "\\u00e9"}\n', '{"a":"é","b":[1,2]}', True),
        ("json", '{"a": 1}', {"a": 1}, True),
        ("json", '{"a": true}', '{"a": 1}', False),
        ("json", '{"a": "1"}', '{"a": 1}', False),
        ("json", "[2, 1]", [1, 2], False),
        ("json", '{"a": 1} and more', '{"a": 1}', False),
        ("json", '{"a":1}\n{"b":2}', '{"a": 1}\n{"b": 2}', True),
        ("json", '{"a":1}', '{"a": 1}\n{"b": 2}', False),
        ("json", "null", "null", True),
        ("json", "nonsense", "null", False),
        ("json", "[" * 100_000, "[]", False),
        ("json", "1e99999999999999999999", "1", False),
        ("json", "same", "same", None),
        ("number", "First 3, then 1,234.50.", "Adding up gives #### 1234.5", True),
        ("number", "1,2,3", 3, True),
        ("number", "12,3456", 3456, True),
        ("number", "pages 10-12", "12", True),
        ("number", "It falls to -12", "12", False),
        ("number", "a loss of -$5", "\u22125", True),
        ("number", "\\boxed{.5}", 0.5, True),
        ("number", "0.00001", 1e-5, True),
        ("number", "It is 0", 0, True),
        ("number", "9007199254740993", "9007199254740992", False),
        ("number", "no idea", "7", False),
        ("number", "7", "seven", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_score(name, answer, reference, expected):
    assert getattr(built_in, name)(answer, reference) is expected


def test_intervals_have_the_published_values():
    # Newcombe, "Two-sided confidence intervals for the single proportion" (1998), table I, method 3.
    for right, count, low, high in [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611)]:
        assert mean_of([1] * right + [0] * (count - right))[1:] == pytest.approx((low, high), abs=5e-5)
    assert mean_of([1, 2, 3, 4, 5]) == pytest.approx((3, 3 - 2.7764 * 0.5**0.5, 3 + 2.7764 * 0.5**0.5), abs=1e-4)
    assert mean_of([100] * 6) == pytest.approx([100 * each for each in mean_of([1] * 6)])


def test_a_few_right_answers_prove_little():
    assert share_of([1] * 8, [1] * 8).low < 0.7 < 0.98 < share_of([1] * 256, [1] * 256).low
    assert share_of([1, 0] * 4, [1, 0] * 4).low < 0.7
    assert share_of([0] * 50, [1] * 50)[:2] == (0, 0)


@pytest.mark.parametrize("count", [20, 256])
@pytest.mark.parametrize(
    ("ours", "theirs", "shared"), [(0.43, 0.9, 0.5), (0.85, 0.9, 0.9), (0.97, 0.99, 0), (0.2, 0.3, 1)]
)
def test_the_interval_of_a_share_holds_the_truth_95_times_in_100(count, ours, theirs, shared):
    draw, held = np.random.default_rng(0), []
    for _ in range(500):
        ease, own, is_shared = draw.random((3, count))
        student, teacher = np.where(is_shared < shared, ease, own) < ours, ease < theirs
        if teacher.any():
            _, low, high = share_of(student.astype(float).tolist(), teacher.astype(float).tolist())
            held.append(low <= ours / theirs <= high)
    assert 0.92 <= np.mean(held) <= (0.98 if count > 100 and shared else 1)
