"""The head's matrix products."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_kd.config.objective import LossConfig
from nemo_kd.losses import Head, LogitLoss, fused_head, products
from nemo_kd.losses.passes import KERNELS
from nemo_kd.verification import formulas
from tests.losses.helpers import assert_close

QWEN = 151_669


class Products(TorchDispatchMode):
    """Collects the matrices of each product. Meta tensors have no values, so a wait for the device would raise."""

    def __init__(self):
        super().__init__()
        self.matrices, self.flops = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket not in (torch.ops.aten.mm, torch.ops.aten.addmm):
            return function(*args, **kwargs or {})
        *_, left, right = (each for each in args if torch.is_tensor(each))
        self.matrices += [left, right, kwargs["out"]]
        self.flops += 2 * left.numel() * right.size(1)
        return kwargs["out"]


@pytest.mark.parametrize("rows", [QWEN, 151_936], ids=["unpadded", "padded"])
@pytest.mark.parametrize("loss", [LogitLoss(), LogitLoss(top_p=0.9)], ids=["whole", "top_p"])
def test_a_gpu_gets_aligned_products_and_no_host_sync(rows, loss):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    student = Head(empty(1001, 2048).requires_grad_(), empty(rows, 2048).requires_grad_())
    teacher, labels = Head(empty(1001, 4096), empty(rows, 4096)), empty(1001, dtype=torch.long)
    with Products() as seen:
        fused_head(student, teacher, labels, loss=loss, vocab_size=QWEN).loss.backward()

    assert seen.flops == pytest.approx(2 * 1001 * QWEN * (3 * 2048 + 4096), rel=1e-3)
    for matrix in seen.matrices:  # cuBLAS's fastest kernels want addresses and rows of a multiple of 16 bytes
        counts = (matrix.storage_offset(), max(matrix.stride()), matrix.size(matrix.stride().index(1)))
        assert all(count * matrix.element_size() % 16 == 0 for count in counts)


@pytest.mark.parametrize(("tokens", "rows"), [(9001, 9001), (9001, 9216), (8192, 8200)])
@pytest.mark.parametrize("onednn", [False, True])
def test_a_vocabulary_with_an_odd_end(tokens, rows, onednn, monkeypatch):
    """Large enough for several chunks, for blocks of rows within each, and for oneDNN."""
    monkeypatch.setattr(products, "prefers_onednn", lambda: onednn and torch.backends.mkldnn.is_available())
    torch.manual_seed(0)
    student, teacher = (Head(torch.randn(150, width), torch.randn(rows, width) / 4) for width in (128, 160))
    hidden, weight = (tensor.double().requires_grad_() for tensor in student)
    logits = hidden @ weight[:tokens].T, teacher.hidden.double() @ teacher.weight[:tokens].double().T
    expected = formulas.divergence(LossConfig(), *logits).sum()

    student = Head(*(tensor.requires_grad_() for tensor in student))
    total = fused_head(student, teacher, vocab_size=tokens, chunk_tokens=100).loss
    assert_close(
        (total, *torch.autograd.grad(total, student)), (expected, *torch.autograd.grad(expected, (hidden, weight)))
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [1, 16, 300], ids=["one row", "thin", "large"])
@pytest.mark.parametrize("turned", list(itertools.product([False, True], repeat=2)), ids=str)
def test_onednn_takes_factors_in_any_layout_and_rounds_only_where_asked(rows, turned, monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    torch.manual_seed(0)
    factors = torch.randn(rows, 400), torch.randn(400, 500)
    left, right = (each.T.contiguous().T if turn else each for each, turn in zip(factors, turned, strict=True))
    expected = (left.double() @ right.double()).float()
    with products.rounded_products():
        rounded = products.cpu_product(left, right)
    torch.testing.assert_close(products.cpu_product(left, right), expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(rounded, expected, atol=0.5, rtol=0)
    assert rounded.equal(rounded.bfloat16().float()) == (rows == 300 and torch.cpu._is_avx512_bf16_supported())


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_thin_product_in_onednn_compiles(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    torch.manual_seed(0)
    rows, weight = torch.randn(24, 40), torch.randn(50, 40)
    with torch.compiler.set_stance("default"), torch._dynamo.config.patch(suppress_errors=False):
        actual = torch.compile(products.thin_product, fullgraph=True, options=dict(KERNELS))(rows, weight.T)
    torch.testing.assert_close(actual, rows @ weight.T)


def test_a_library_that_cannot_add_within_a_product_is_passed_over():
    """A CPU has no such kernel, like older releases of torch on a GPU."""
    add = products._mixed_adder(torch.device("cpu"), torch.bfloat16)
    total, left, right = torch.ones(8, 8), torch.randn(8, 4).bfloat16(), torch.randn(4, 8).bfloat16()
    add(total, left, right)
    torch.testing.assert_close(total, 1 + left.float() @ right.float())
