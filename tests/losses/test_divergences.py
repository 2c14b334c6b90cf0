"""The fused head against float64 formulas on whole distributions."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from nemo_kd.config.objective import DIVERGENCES, LossConfig
from nemo_kd.losses import Head, fused_head
from nemo_kd.losses.divergences import divergence_class
from nemo_kd.verification import formulas
from tests.ranks import run_ranks

TOKENS, ROWS = 50, 64


def draw(name, seed):
    """Settings and heads. The logits range from nearly flat to hundreds apart."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    loss = LossConfig(
        name=name,
        temperature=rng.choice([1, 1, 0.7, 3]),
        scale_by_t2=rng.random() < 0.5,
        beta=rng.choice([None, 0.02, 0.9]) if hasattr(divergence_class(name), "beta") else None,
        top_k=rng.choice([None, None, 1, 7, 40, 90]),
        top_p=rng.choice([None, None, 0.3, 0.9]),
    )
    tokens, scale = rng.randint(1, 9), rng.choice([0.1, 1, 5, 40])

    def head(width):
        # Few enough bits for fp32 to hold the logits exactly, so that any error is the head's.
        hidden = torch.randint(-64, 65, (tokens, width), generator=generator) / 64
        return Head(hidden, (scale * torch.randn(ROWS, width, generator=generator) * 256).round() / 256)

    return loss, head(3), head(5), torch.randint(TOKENS, (tokens,), generator=generator), rng.choice([0, 0.3])


def fused(loss, student, teacher, labels, lm_weight, group=None, vocab_size=TOKENS):
    student = Head(*(tensor.clone().requires_grad_() for tensor in student))
    options = {"lm_weight": lm_weight, "vocab_size": vocab_size, "group": group, "chunk_tokens": 4}
    sums = fused_head(student, teacher, labels if lm_weight else None, loss=loss.build(), **options)
    sums.loss.backward()
    return sums.loss.detach().cpu(), student.hidden.grad.cpu(), student.weight.grad.cpu()


def exact(loss, student, teacher, labels, lm_weight):
    hidden, weight = (tensor.double().requires_grad_() for tensor in student)
    ours, theirs = hidden @ weight[:TOKENS].T, teacher.hidden.double() @ teacher.weight[:TOKENS].double().T
    total = formulas.divergence(loss, ours, theirs).sum() + lm_weight * cross_entropy(ours, labels, reduction="sum")
    total.backward()
    return total.detach(), hidden.grad, weight.grad


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-4 * max(theirs.abs().max().item(), 1))


@pytest.mark.parametrize("name", DIVERGENCES)
@settings(max_examples=150, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**31))
def test_value_and_gradient(name, seed):
    assert_close(fused(*draw(name, seed)), exact(*draw(name, seed)))


def _on_my_share(cases):
    rank, results = torch.distributed.get_rank(), []
    for case in cases:
        loss, student, teacher, labels, lm_weight = draw(*case)
        heads = (Head(head.hidden.cuda(), head.weight.chunk(2)[rank].cuda()) for head in (student, teacher))
        results.append(fused(loss, *heads, labels.cuda(), lm_weight, torch.distributed.group.WORLD))
    return results


@pytest.mark.stack
@pytest.mark.gpu
def test_value_and_gradient_at_tp2():
    cases = [(name, seed) for name in DIVERGENCES for seed in range(40)]
    for case, first, second in zip(cases, *run_ranks(_on_my_share, 2, cases), strict=True):
        assert first[0] == second[0]
        assert_close((first[0], first[1] + second[1], torch.cat([first[2], second[2]])), exact(*draw(*case)))


@pytest.mark.parametrize("name", DIVERGENCES)
def test_a_probability_that_underflows(name):
    student, teacher = (Head(torch.tensor([logits]), torch.eye(3)) for logits in ([0.0, -120, 1], [1.0, -120, 0]))
    case = (LossConfig(name=name), student, teacher, torch.tensor([0]), 0)
    torch.testing.assert_close(fused(*case, vocab_size=3), exact(*case), atol=1e-6, rtol=1e-6, check_dtype=False)


def test_padding_rows_take_no_part():
    loss, student, teacher, labels, _ = draw("jsd", 1)
    teacher = Head(teacher.hidden, torch.cat([teacher.weight[:TOKENS], torch.full((22, 5), torch.nan)]))
    student.weight[TOKENS:] = 1e9
    actual = fused(loss, student, teacher, labels, 0.5)
    assert_close(actual, exact(loss, student, teacher, labels, 0.5))
    assert not actual[2][TOKENS:].any()


def test_nearly_equal_models_in_bf16():
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(32, 64, generator=generator), torch.randn(TOKENS, 64, generator=generator) / 2
    teacher = Head(hidden.bfloat16(), weight.bfloat16())
    student = Head((hidden + 0.01 * torch.randn(32, 64, generator=generator)).bfloat16(), teacher.weight)
    case = (LossConfig(), student, teacher, torch.zeros(32).long(), 0)
    for ours, theirs in zip(fused(*case), exact(*case), strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_no_tokens():
    loss, student, teacher, labels, _ = draw("reverse_kl", 2)
    empty = (Head(head.hidden[:0], head.weight) for head in (student, teacher))
    value, _, weight_gradient = fused(loss, *empty, labels[:0], 0.5)
    assert value == 0 and not weight_gradient.any()


@pytest.mark.parametrize("name", DIVERGENCES)
def test_it_is_a_divergence(name):
    """Positive between different distributions, and zero between equal ones and on entries that don't exist."""
    log_t, log_s = torch.randn(2, 5, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    terms, absent = divergence_class(name)().terms, torch.full((1, 3), -1e30)
    assert (terms(log_t, log_s).sum(-1) > 1e-3).all()
    assert terms(log_t, log_t).sum(-1).abs().max() < 1e-12 and not terms(absent, absent).any()
