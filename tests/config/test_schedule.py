"""The learning rate of each step, against numbers worked out by hand and against `transformers`' schedule."""

import pytest
import torch
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

from nemo_kd.config.training import OptimConfig


@pytest.mark.parametrize(
    ("keys", "max_steps", "rates"),
    [
        ({}, 100, {1: 0.2, 4: 0.8, 5: 1, 100: 0.1}),
        ({}, 40, {1: 0.5, 2: 1, 21: 0.55, 40: 0.1}),
        ({}, 10**6, {250: 0.5, 500: 1}),
        ({"warmup_steps": 0}, 4, {1: 1, 2: 0.775, 3: 0.325, 4: 0.1}),
        ({"schedule": "linear", "warmup_steps": 2, "min_lr": 0}, 6, {1: 0.5, 2: 1, 3: 0.75, 5: 0.25, 6: 0}),
        ({"schedule": "linear", "warmup_steps": 1, "decay_steps": 4}, 9, {2: 0.7, 4: 0.1, 9: 0.1}),
        ({"schedule": "constant", "warmup_steps": 4}, 9, {1: 0.25, 4: 1, 9: 1}),
    ],
)
def test_rates(keys, max_steps, rates):
    config = OptimConfig(lr=1, **keys)
    assert {step: config.rate(step, max_steps) for step in rates} == pytest.approx(rates)


def test_the_cosine_is_that_of_transformers():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    (share,) = get_cosine_with_min_lr_schedule_with_warmup(optimizer, 7, 60, min_lr=2e-5).lr_lambdas
    config, steps = OptimConfig(lr=3e-4, warmup_steps=7, min_lr=2e-5), range(1, 61)
    assert [config.rate(step, 60) for step in steps] == pytest.approx([3e-4 * share(step) for step in steps])
