import re
import subprocess
import sys

import pytest
import torch

from nemo_kd import selftest
from nemo_kd.jobs import starting
from nemo_kd.portable.speed import fastest_products
from nemo_kd.verification import formulas


def test_importing_the_package_loads_and_patches_nothing():
    script = "import sys, nemo_kd, nemo_kd.portable; assert not {'torch', 'nemo'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("rows", [0, 3, 300])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 2)[:, : x.size(1)]])
def test_thefastest_products_are_the_same_products(rows, view):
    torch.manual_seed(0)
    left, right, weights = torch.randn(rows, 400), torch.randn(400, 500), torch.randn(rows, 500)

    def with_gradients(*factors):
        factors = [view(factor).detach().requires_grad_() for factor in factors]
        result = torch.mm(*factors)
        return result, *torch.autograd.grad(result, factors, weights.to(result.dtype))

    with fastest_products():
        ours = with_gradients(left, right)
    torch.testing.assert_close(
        ours, with_gradients(left.double(), right.double()), atol=2e-4, rtol=0, check_dtype=False
    )


@pytest.mark.stack
def test_selftest_prints_a_line_a_case_and_notices_a_wrong_result(capsys, monkeypatch):
    assert selftest.main(["--only", "selective"]) == 0
    printed = capsys.readouterr().out
    assert "ok    selective recompute" in printed
    assert re.search(r"(?s)For a bug report:.*megatron-core 0\.15.*CPU: \d+ x .*GPU: ", printed)
    distance = formulas.distance
    monkeypatch.setattr(formulas, "distance", lambda *args: 1.001 * distance(*args))
    assert selftest.main(["--only", "selective"]) == 1
    assert "FAIL  selective recompute" in capsys.readouterr().out


def _fit_with_a_wrong_gradient(rank, *job):
    """That of one tensor is 5% too large, which the losses don't show."""
    from nemo_kd.jobs.train.loop import Loop

    def spoil(loop, trainer, model):
        model.core_module.decoder.layers[2].mlp.linear_fc2.weight.register_hook(lambda gradient: 1.05 * gradient)

    Loop.on_fit_start = spoil
    return starting._on_a_rank(rank, *job)


def _fit_without_master_weights(rank, *job):
    """Resuming takes them from the rounded weights."""
    from nemo_kd.jobs.train.loop import Loop

    start = Loop.on_train_start
    Loop.on_train_start = lambda *args: (start(*args), args[1].optimizers[0].mcore_optimizer.reload_model_params())
    return starting._on_a_rank(rank, *job)


@pytest.mark.stack
@pytest.mark.parametrize(
    ("case", "fit", "named"),
    [
        ("bf16, one rank", _fit_with_a_wrong_gradient, "layers.2.mlp.down_proj"),
        ("bf16, resumed, DP", _fit_without_master_weights, "beside an unbroken run"),
    ],
)
def test_selftest_tells_an_error_from_the_rounding_of_bf16(capsys, monkeypatch, case, fit, named):
    monkeypatch.setattr(starting, "_on_a_rank", fit)
    assert selftest.main(["--only", case]) == 1
    assert named in capsys.readouterr().out


@pytest.mark.stack
def test_selftest_names_a_fast_path_that_gave_way(capsys, monkeypatch, tmp_path):
    """Here, for want of a compiler. Both ranks find that, and it is said once."""
    monkeypatch.setenv("NEMO_KD_COMPILE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert selftest.main(["--cpu", "--only", "JSD"]) == 0
    assert capsys.readouterr().out.count("The loss runs uncompiled, which is slower. Compiling it failed") == 1
