"""Which exchanges between pipeline stages overlap with computation. The matrix checks the results of training."""

import time

import pytest
import torch

from tests.checkpoints.helpers import small_architecture
from tests.ranks import run_ranks

pytestmark = pytest.mark.stack
WIDTH = 64


def _settings(store, layouts):
    from nemo_kd.modeling.payload import order_exchanges
    from nemo_kd.modeling.spec import nemo_config

    found = []
    for vpp, overlap in layouts:
        config = nemo_config(small_architecture())
        config.virtual_pipeline_model_parallel_size = vpp  # as a user's strategy sets it, after `distill()` has begun
        config.overlap_p2p_comm &= overlap  # as NeMo's `MegatronCommOverlapCallback` may
        order_exchanges(config)
        found.append((config.overlap_p2p_comm, config.batch_p2p_comm, config.deallocate_pipeline_outputs))
    return found


def test_interleaving_overlaps_the_exchanges_and_frees_nothing_that_is_being_sent():
    (found,) = run_ranks(_settings, 1, [(2, True), (2, False), (None, True)], join=False)
    assert found == [(True, False, False), (False, False, True), (False, True, True)]


def _run_frozen(counts):
    """Each chunk appends a digit to the state, so the result tells which chunks a micro-batch passed, in order."""
    from megatron.core import parallel_state

    from nemo_kd.distillation.schedule import run_frozen
    from nemo_kd.modeling.payload import TEACHER
    from nemo_kd.modeling.spec import nemo_config

    rank, stages = torch.distributed.get_rank(), torch.distributed.get_world_size()
    parallel_state.initialize_model_parallel(1, stages, 2)
    layout = {"pipeline_model_parallel_size": stages, "virtual_pipeline_model_parallel_size": 2}
    architecture = small_architecture(hidden_size=WIDTH, num_layers=2 * stages)
    config = nemo_config(architecture, pipeline_dtype=torch.float32, **layout)

    class Digits:
        width = WIDTH

        def advance(self, chunk, states, batch):
            time.sleep(0.05 * (rank == stages - 1))  # so that the stage before is done sooner than its last send
            state = states.get(TEACHER, batch.tokens.T[..., None].expand(-1, -1, WIDTH))
            return {TEACHER: 10.0 * state + chunk * stages + rank + 1}

    def finish(batch, states):
        return states[TEACHER].unique().item()

    def loader():
        ones = torch.ones(1, 8, dtype=torch.long)
        for number in range(1, 10):
            yield {"tokens": number * ones, "labels": ones, "loss_mask": ones, "position_ids": torch.arange(8)[None]}

    results = [run_frozen({TEACHER: Digits()}, config, loader(), count, finish) for count in counts]
    assert config.overlap_p2p_comm and config.overlap_p2p_comm_warmup_flush
    return results


@pytest.mark.gpu
@pytest.mark.parametrize(("stages", "digits"), [(2, "1234"), (3, "123456")])
def test_frozen_models_overlap_their_exchanges_and_lose_none(stages, digits):
    counts = [stages, 3 * stages]
    expected = [[int(f"{number + 1}{digits}") for number in range(count)] for count in counts]
    assert run_ranks(_run_frozen, stages, counts)[-1] == expected
