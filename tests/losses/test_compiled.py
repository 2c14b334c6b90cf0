"""The compiled head against float64, and how it gives way."""

import warnings

import pytest
import torch
from torch._dynamo.utils import counters

from nemo_kd.config.objective import DIVERGENCES, LossConfig
from nemo_kd.errors import SlowPathWarning, UserError
from nemo_kd.losses import Divergence, ForwardKL, Head, LogitLoss, compiling, fused_head
from nemo_kd.losses.cross_tokenizer import CrossTokenizerTargets
from nemo_kd.losses.passes import exp_, run_compiled
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.targets import Targets
from nemo_kd.losses.vocabulary import ABSENT
from nemo_kd.verification import formulas
from tests.losses.helpers import TOKENS, assert_close, draw, exact, fused

CASE = draw("jsd", 5)[1:4]


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.setenv("NEMO_KD_COMPILE", "1")
    monkeypatch.setattr(compiling, "_passed", {})
    torch.compiler.reset()
    counters.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        yield


def assert_compiled_whole():
    assert counters["stats"]["unique_graphs"] >= 2 and not counters["graph_break"]


def gradients(teacher, loss=None):
    student = Head(*(tensor.clone().requires_grad_() for tensor in CASE[0]))
    total = fused_head(student, teacher, CASE[2], loss=loss, lm_weight=0.3, vocab_size=TOKENS).loss
    return total.detach().double(), *(each.double() for each in torch.autograd.grad(total, student))


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        *(
            pytest.param(LossConfig(name=name), marks=[pytest.mark.exhaustive] * (name != "forward_kl"))
            for name in DIVERGENCES
        ),
        LossConfig(name="jsd", temperature=3, top_p=0.9),
    ],
    ids=[*DIVERGENCES, "truncated"],
)
def test_value_and_gradient(loss):
    state = torch.get_rng_state()
    assert_close(fused(loss, *CASE, 0.3), exact(loss, *CASE, 0.3))
    assert_compiled_whole()
    assert torch.get_rng_state().equal(state)

    graphs = counters["stats"]["unique_graphs"]
    for seed in range(12):  # other numbers of tokens, other weights, and logits that are hundreds apart
        case = (loss, *draw("jsd", seed)[1:4], 0.1 + seed)
        assert_close(fused(*case), exact(*case))
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.slow
def test_a_whole_recording_gives_the_teachers_gradient():
    logits = CASE[1].hidden @ CASE[1].weight[:TOKENS].T
    assert_close(
        gradients(Targets(recorded=Recorded.of(logits, CASE[2], TOKENS, 1.0, None))), exact(LossConfig(), *CASE, 0.3)
    )
    assert_compiled_whole()


@pytest.mark.slow
def test_across_tokenizers():
    """The teacher has 70 tokens, some of which are left out. One position is unaligned, and another has no label."""
    loss, (student, teacher, labels) = LossConfig(temperature=2), draw("jsd", 0)[1:4]
    teacher = Head(teacher.hidden, torch.cat([teacher.weight, -teacher.weight]))
    ours, theirs, rows = torch.arange(TOKENS) % 20, torch.arange(70) * 5 % 21, torch.arange(len(labels))
    marks = {"aligned": rows != 1, "labels": labels, "labelled": rows != 2}
    targets = CrossTokenizerTargets(head=teacher, student_classes=ours, teacher_classes=theirs, class_count=20, **marks)

    def pooled(logits, classes, temperature):
        return torch.stack([temperature * (logits[:, classes == n] / temperature).logsumexp(1) for n in range(20)], 1)

    hidden, weight = (tensor.double().requires_grad_() for tensor in student)
    logits, taught = hidden @ weight[:TOKENS].T, teacher.hidden.double() @ teacher.weight[:70].double().T
    between = formulas.divergence(loss, pooled(logits, ours, 2), pooled(taught, theirs, 2))
    rivals = pooled(logits, ours, 1)[rows, ours[labels]].where(marks["aligned"], logits.logsumexp(1))
    within, plain = rivals - logits[rows, labels], logits.logsumexp(1) - logits[rows, labels]
    total = (between * marks["aligned"] + within * marks["labelled"] + 0.3 * plain).sum()

    assert_close(fused(loss, student, targets, labels, 0.3), (total, *torch.autograd.grad(total, (hidden, weight))))
    assert_compiled_whole()


@pytest.mark.slow
def test_the_compiled_exponential_is_as_exact_as_torchs():
    x = torch.cat([torch.linspace(-87, 1, 10**5), torch.tensor([0, ABSENT, -torch.inf, torch.nan])]).view(2, -1)
    torch.testing.assert_close(
        run_compiled(exp_, x.clone()).double(), x.double().exp(), rtol=2e-7, atol=0, equal_nan=True
    )


class Scaled(Divergence):
    factor = 1.0

    def terms(self, log_t, log_s):
        return self.factor * ForwardKL().terms(log_t, log_s)


@pytest.mark.slow
def test_a_users_divergence_is_compiled_and_may_change():
    loss = LogitLoss(Scaled())
    assert_close(gradients(CASE[1], loss), exact(LossConfig(), *CASE, 0.3))
    loss.divergence.factor = 2.0
    assert_close(gradients(CASE[1], loss), [2 * each for each in exact(LossConfig(), *CASE, 0.15)])
    assert_compiled_whole()


class WrongOnceCompiled(Divergence):
    def terms(self, log_t, log_s):
        """Only in its gradient."""
        error = (log_s.exp() - log_s.exp().detach()) * log_t.exp() / 100
        return ForwardKL().terms(log_t, log_s) + error * torch.compiler.is_compiling()


@pytest.mark.slow
def test_a_wrong_kernel_gives_way_with_one_warning():
    with pytest.warns(SlowPathWarning, match="uncompiled.*another result"):
        assert_close(gradients(CASE[1], LogitLoss(WrongOnceCompiled())), exact(LossConfig(), *CASE, 0.3))
    assert_close(gradients(CASE[1], LogitLoss(WrongOnceCompiled())), exact(LossConfig(), *CASE, 0.3))


def test_a_small_head_on_a_cpu_is_not_compiled(monkeypatch):
    monkeypatch.delenv("NEMO_KD_COMPILE")
    assert_close(gradients(CASE[1]), exact(LossConfig(), *CASE, 0.3))
    assert not counters["stats"]["unique_graphs"]


def test_another_value_of_the_variable_is_refused(monkeypatch):
    monkeypatch.setenv("NEMO_KD_COMPILE", "no")
    with pytest.raises(UserError, match="NEMO_KD_COMPILE=no must be 0 or 1"):
        gradients(CASE[1])
