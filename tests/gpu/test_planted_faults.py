"""Faults that no test on a CPU would see. Each is planted in a rank, and must fail the check that guards against it."""

from dataclasses import replace

import pytest

from nemo_kd.errors import RunError
from nemo_kd.verification.cases import SAMPLED, Case, in_bf16
from tests.gpu.steps import assert_within_budget, ledger_of_a_step
from tests.gpu.test_waits import BATCHES, COPIES, LAYERS, WAITS
from tests.simulation import simulated_gpus
from tests.verification.holding import assert_matches_float64

pytestmark = [pytest.mark.stack, pytest.mark.simulated_gpu]


def labels_on_the_host():
    from nemo_kd.modeling.batch import Batch

    make = Batch.from_loader
    Batch.from_loader = lambda *args: replace(batch := make(*args), labels=batch.labels.cpu())


def seeds_on_the_host():
    from nemo_kd.backends.sampling import Sampling

    choose = Sampling.choose
    Sampling.choose = lambda sampling, logits, seeds, *more: choose(sampling, logits, seeds.cpu(), *more)


def a_merge_on_the_host():
    """Of a weight that has gone there, with an adapter that has not."""
    from nemo_kd.modeling.lora import Adapter

    merge = Adapter.merged_into
    Adapter.merged_into = lambda adapter, weight: merge(adapter, weight.cpu())


def votes_on_the_host():
    from nemo_kd.portable import transfers

    send = transfers.to_device
    transfers.to_device = lambda tensor, *more: tensor if tensor.shape == (3,) else send(tensor, *more)


FAULTS = [
    (labels_on_the_host, Case("in the loss", 1), r"(?s)losses/chunk.py.*got tensors on the GPU, and one of shape"),
    (seeds_on_the_host, Case("in generating", 1, SAMPLED), r"(?s)_add_gumbel_noise.*got tensors on the GPU"),
    (a_merge_on_the_host, Case("in a save", 1, "student.lora.rank=3"), r"(?s)saving.py.*got tensors on the GPU"),
    (votes_on_the_host, Case("in a collective", 2), r"(?s)over_ranks.*NCCL's allreduce_ got a tensor on the host"),
]


@pytest.mark.parametrize(("plant", "case", "message"), FAULTS, ids=[case.name for _, case, _ in FAULTS])
def test_a_tensor_on_the_wrong_device_fails_the_matrix(plant, case, message, tmp_path, caplog):
    with simulated_gpus(plant), pytest.raises(RunError, match=message):
        assert_matches_float64(case, tmp_path, caplog)


def an_item_in_a_layer():
    from megatron.core.transformer.mlp import MLP

    def checked(mlp, hidden, *more, forward=MLP.forward, **options):
        assert not mlp.training or hidden.isfinite().all().item()
        return forward(mlp, hidden, *more, **options)

    MLP.forward = checked


def test_an_item_in_a_layer_breaks_the_budget(tmp_path):
    ledger = ledger_of_a_step(in_bf16("", 1, ""), tmp_path, an_item_in_a_layer)
    with pytest.raises(AssertionError, match=rf"test_planted_faults.checked': {LAYERS * BATCHES}"):
        assert_within_budget(ledger, WAITS, COPIES + BATCHES)
