import pytest
import torch

from tests.runs.harm import Trials
from tests.training_runs import GPUS

pytestmark = [pytest.mark.stack, pytest.mark.gpu]


@pytest.fixture(scope="module")
def trials(job, tmp_path_factory):
    return Trials(job, tmp_path_factory.mktemp("harm"))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 30))])
def test_the_same_command_ends_with_the_unbroken_runs_weights(trials, seed):
    _, actual, expected = trials.run(seed)
    torch.testing.assert_close(actual, expected, atol=1e-4 if GPUS else 0, rtol=0)
