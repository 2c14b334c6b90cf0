import subprocess
import sys

import pytest
import torch

from nemo_kd.portable.speed import fastest_products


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
