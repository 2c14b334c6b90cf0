"""The fused head against float64 formulas on whole distributions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_kd.config.objective import DIVERGENCES, LossConfig
from nemo_kd.errors import UserError
from nemo_kd.losses import Divergence, Head, LogitLoss, fused_head
from nemo_kd.losses.chunk import cut_depth
from nemo_kd.losses.divergences import divergence_class
from nemo_kd.losses.passes import Softmax, run_plain
from nemo_kd.losses.vocabulary import Shard
from tests.losses.helpers import TOKENS, assert_close, draw, exact, fused
from tests.ranks import run_ranks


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


@pytest.mark.parametrize("top_p", [1e-12, 0.3, 0.95, 0.9999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_top_p_keeps_what_a_sort_would(top_p, dtype):
    """Over a real vocabulary's size, from flat rows to peaked ones, and with ties."""
    logits = torch.randn(4, 49152, generator=torch.Generator().manual_seed(0), dtype=dtype)
    logits *= torch.tensor([[0.01], [1], [4], [30]])
    logits[2] = logits[2].round()
    peak = logits.amax(-1, keepdim=True)
    teacher = Softmax(logits, peak, (logits - peak).logsumexp(-1, keepdim=True), 1.0)
    kept = peak - logits <= cut_depth(teacher, None, top_p, Shard(49152, 49152, None), run_plain)
    t, least = logits.double().softmax(-1), logits.where(kept, torch.inf).amin(-1, keepdim=True)
    assert kept.any(-1).all() and ((t * kept).sum(-1) > top_p - 2e-6).all()
    assert ((t * (logits > least)).sum(-1) < top_p + 2e-6).all()


def test_a_teacher_with_too_few_rows_is_refused():
    _, student, teacher, *_ = draw("jsd", 0)
    with pytest.raises(UserError, match="has 40 rows for 64 tokens"):
        fused_head(student, Head(teacher.hidden, teacher.weight[:40]))


def test_a_users_divergence_sees_no_columns_beyond_the_vocabulary():
    class ChiSquared(Divergence):
        def terms(self, log_t, log_s):
            return (log_t.exp() - log_s.exp()).square() / log_s.exp()  # 0 / 0 for an entry that doesn't exist

    torch.manual_seed(0)
    student, teacher = (Head(torch.randn(5, 3), torch.randn(50, 3) / 3) for _ in range(2))
    student.weight.requires_grad_()
    log_s, log_t = ((head.hidden.double() @ head.weight.double().T).log_softmax(-1) for head in (student, teacher))
    ours, theirs = (
        fused_head(student, teacher, loss=LogitLoss(ChiSquared())).loss,
        ChiSquared().terms(log_t, log_s).sum(),
    )
    gradients = [torch.autograd.grad(total, student.weight)[0].double() for total in (ours, theirs)]
    assert_close((ours, gradients[0]), (theirs, gradients[1]))


def test_mixed_types_and_a_top_k_that_only_the_padding_reaches():
    _, student, teacher, labels, _ = draw("jsd", 3)
    student, teacher = (Head(head.hidden.double(), head.weight.repeat(8, 1)) for head in (student, teacher))
    case = (LossConfig(top_k=300), student, teacher, labels, 0.3)
    assert_close(fused(*case), exact(*case))
