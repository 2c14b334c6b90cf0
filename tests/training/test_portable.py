import subprocess
import sys

import pytest
import torch

from nemo_kd.portable.speed import fastest_products
from tests.ranks import run_ranks


def test_importing_the_package_loads_and_patches_nothing():
    script = "import sys, nemo_kd, nemo_kd.portable; assert not {'torch', 'nemo'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def _devices_under_meta():
    with torch.device("meta"):
        made = [torch.tensor(1), torch.empty(1), torch.zeros(1), torch.ones(1), torch.full([1], 1), torch.arange(1)]
    return {tensor.device.type for tensor in made}


@pytest.mark.stack
def test_a_cpu_rank_follows_the_default_device():
    """transformers 5 builds a model on `meta`, and would leave a buffer that is made elsewhere uninitialized."""
    assert run_ranks(_devices_under_meta, 1, on_gpu=False) == [{"meta"}]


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
