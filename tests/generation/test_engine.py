"""The paged cache, the lanes of a pipeline, and the faster ways to run a decode step, on the ranks' own generators."""

import collections
import contextlib
import functools
import os
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nemo_kd.backends import frozen_model
from nemo_kd.backends.sampling import GREEDY, Request, Sampling
from nemo_kd.commands.model_arguments import config_for
from nemo_kd.errors import SlowPathWarning
from nemo_kd.jobs.generate.on_ranks import plan_generating
from nemo_kd.planning.checks import check_here
from nemo_kd.planning.inputs import teacher_files
from nemo_kd.verification import reference
from tests.generation.helpers import greedy
from tests.simulation import simulated_gpus
from tests.simulation.card import gpu
from tests.tiny import tiny_hf

pytestmark = pytest.mark.stack

TOKENS, STOPS = 50, (2,)
# They end on either side of a page's last place, and long ones come to need the pages that short ones have left.
SIZES = [(1, 70), (31, 2), (32, 34), (33, 1), (2, 31), (70, 40), (1, 1), (64, 9), (5, 60), (1, 33), (12, 17)]
UNEVEN = [
    Request([3 + (11 * row + at * at) % 47 for at in range(length)], limit, (row,))
    for row, (length, limit) in enumerate(SIZES)
]
IN_TRANSFORMERS = {"teacher.backend": "transformers"}


def _on_a_rank(rank, files, config, function):
    from nemo_kd import portable

    portable.install()
    from nemo_kd.modeling.payload import STUDENT
    from nemo_kd.training.trainer import load_frozen

    load_frozen(rank, config, files, model := frozen_model(files, config, STUDENT))
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        return function(functools.partial(model.generator, TOKENS))


def on_ranks(function, model, keys=None):
    """Each rank's result. The function gets what makes a generator from its stop tokens and its batch size."""
    keys = {"trainer.precision": "fp32", "cache_dir": str(model.parent / "cache")} | (keys or {})
    config, _ = config_for(str(model), None, {}, keys)
    ranks, problems = check_here(config, [], None)
    return ranks.run(_on_a_rank, teacher_files(plan_generating(config, problems).student, config), config, function)


def tokens_of(generator, requests=UNEVEN, sampling=GREEDY):
    return [answer.tokens for answer in generator.answer(requests, sampling)]


def _in_any_batch(generator):
    sampled = [tokens_of(generator(STOPS, size), sampling=Sampling()) for size in (2, 16)]
    return tokens_of(generator(STOPS, 4)), sampled


@pytest.mark.parametrize(
    ("family", "keys"),
    [("gemma2", {}), ("mamba2", {"parallel.pp": 2}), ("mistral", IN_TRANSFORMERS), ("mamba", IN_TRANSFORMERS)],
)
def test_uneven_rows_get_the_answers_that_they_get_alone(tmp_path, family, keys):
    folder = tiny_hf(tmp_path / "model", family, seed=3, tie_word_embeddings=False)
    model = reference.load(folder, torch.float32)
    expected = [greedy(model, each.prompt, each.limit, STOPS) for each in UNEVEN]
    assert sum(len(each) > 30 for each in expected) >= 2
    for answers, (in_pairs, at_once) in on_ranks(_in_any_batch, folder, keys):
        assert answers == expected
        assert in_pairs == at_once != expected


def _costs(batches, generator):
    """The operations in products, and the bytes of the caches, for each batch of requests."""
    from nemo_kd.backends.decoding.lane import Lane

    def cost(requests):
        with (
            FlopCounterMode(display=False) as counter,
            mock.patch.object(Lane, "take", autospec=True, side_effect=Lane.take) as take,
        ):
            generator.answer(requests, GREEDY)
        caches = take.call_args.args[0].caches[0] if take.called else []
        return counter.get_total_flops(), sum(tensor.nbytes for each in caches for tensor in each.tensors())

    generator = generator((), 64)
    generator.answer(batches[0], GREEDY)  # with its trials
    return list(map(cost, batches))


@pytest.mark.parametrize(("family", "keys"), [("llama", {}), ("llama", IN_TRANSFORMERS), ("mamba", IN_TRANSFORMERS)])
def test_a_long_row_costs_the_short_ones_nothing(tmp_path, family, keys):
    """Nor does one whose answer is long, once theirs have ended."""
    folder = tiny_hf(tmp_path / "model", family, max_position_embeddings=1024, num_hidden_layers=1)
    short, long = [Request([5] * (3 + row % 4), 4 + row % 2) for row in range(31)], Request([5] * 200, 6)
    late = Request([5] * 4, 24)
    ((*sums, short, long, late),) = on_ranks(
        functools.partial(_costs, [[*short, long], [*short, late], short, [long], [late]]), folder, keys
    )
    for together, other in zip(sums, (long, late), strict=True):
        assert short[0] < together[0] <= 1.1 * (short[0] + other[0])
        assert together[1] <= short[1] + other[1]


def test_mambas_work_grows_with_the_answer_and_its_state_does_not(tmp_path):
    folder = tiny_hf(tmp_path / "model", "mamba2", num_hidden_layers=1)
    ((short, long),) = on_ranks(functools.partial(_costs, [[Request([5], limit)] for limit in (3, 30)]), folder)
    assert long == (10 * short[0], short[1]) and all(short)


def _share_of_turns_at_work(generator):
    from nemo_kd.backends.decoding.engine import Engine

    with contextlib.ExitStack() as stack:
        runs, turns = (
            stack.enter_context(mock.patch.object(Engine, name, autospec=True, side_effect=getattr(Engine, name)))
            for name in ("_run", "_pass_on")
        )
        generator((), 8).answer([Request([5, 6], 32)] * 8, GREEDY)
    return runs.call_count / turns.call_count


def test_all_stages_of_a_pipeline_work_at_once(tmp_path):
    assert min(on_ranks(_share_of_turns_at_work, tiny_hf(tmp_path / "model"), {"parallel.pp": 4})) > 0.95


def _plain_and_fast(generator, sizes=(4,)):
    """The answers, and what the simulated GPU noted of the fast way once its trial was over."""
    os.environ["NEMO_KD_COMPILE"] = "0"
    requests = (2 * UNEVEN)[: max(*sizes, 6)]
    plain = tokens_of(generator(STOPS, 4), requests, Sampling())
    os.environ["NEMO_KD_COMPILE"] = "1"
    for size in sizes:
        assert tokens_of(generator(STOPS, size), requests, Sampling()) == plain
    fast = generator((), 8)
    fast.answer([Request([5], 1)], GREEDY)  # shorter than its trial
    gpu.ledger.clear()
    fast.answer([Request([5] * length, 48) for length in range(1, 9)], Sampling())
    return collections.Counter(what if kind == "graph" else kind for kind, what, _ in gpu.ledger.elements())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys", "sizes"),
    [
        ("llama", {}, (4,)),
        *(
            pytest.param(*case, (4, 22), marks=pytest.mark.exhaustive)
            for case in [("gemma2", {}), ("mamba2", {"parallel.pp": 2}), ("granite", IN_TRANSFORMERS)]
        ),
    ],
)
def test_compiled_steps_choose_the_same_tokens(tmp_path, family, keys, sizes):
    folder = tiny_hf(tmp_path / "model", family, num_hidden_layers=2)
    for compiled in on_ranks(functools.partial(_graphs_compiled, sizes), folder, keys):
        assert 1 <= compiled <= 3 + 2 * len(sizes)  # the layers of each kind, the logits and the noise


def _without_a_compiler(folder, generator):
    plain = tokens_of(generator(STOPS, 4), UNEVEN[1:5])
    os.environ.update(NEMO_KD_COMPILE="1", PATH=folder, TORCHINDUCTOR_CACHE_DIR=folder)
    with pytest.warns(SlowPathWarning, match="Decode steps run an operation at a time.* compiler"):
        return plain, tokens_of(generator(STOPS, 4), UNEVEN[1:5])


def test_compiled_steps_give_way_without_a_compiler(tmp_path):
    folder = tiny_hf(tmp_path / "model", num_hidden_layers=1)
    ((plain, given_way),) = on_ranks(functools.partial(_without_a_compiler, str(tmp_path)), folder)
    assert given_way == plain


def _graphs_compiled(sizes, generator):
    _plain_and_fast(generator, sizes)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mistral", {}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("granite", IN_TRANSFORMERS),
                ("mamba2", {}),
                ("gpt2", {"parallel.tp": 2, "parallel.sp": True}),
                ("llama", {"parallel.pp": 2, "teacher.real_quant_cfg": "fp8_real_quant"}),
            ]
        ),
    ],
)
def test_graphs_replay_the_steps_and_the_host_waits_once_in_16_tokens(tmp_path, family, keys):
    with simulated_gpus():
        ledgers = on_ranks(_plain_and_fast, tiny_hf(tmp_path / "model", family, num_hidden_layers=2), keys)
    lanes = keys.get("parallel.pp", 1)
    for ledger in ledgers:
        assert (ledger["wait"], ledger["capture"], ledger["replay"]) == (48 / 16, lanes, 47 * lanes)


def _with_a_fault(fault, generator):
    from nemo_kd.backends.decoding.cache import KeyValues

    attend = KeyValues.attend
    planted = {
        "a wait": lambda cache, query, *more: attend(cache, query * bool(query.any()), *more),
        # A replay misses what Python does, here between two steps.
        "a step on the host": lambda cache, query, *more: attend(cache, query, *more) * (1 + _counted(cache)),
    }
    os.environ["NEMO_KD_COMPILE"] = "0"
    with mock.patch.object(KeyValues, "attend", planted[fault]):
        plain = tokens_of(generator(STOPS, 4), UNEVEN[1:5])
        os.environ["NEMO_KD_COMPILE"] = "1"
        with pytest.warns(SlowPathWarning) as caught:
            assert tokens_of(generator(STOPS, 4), UNEVEN[1:5]) == plain
    return str(caught.pop(SlowPathWarning).message)


def _counted(cache):
    cache.calls = getattr(cache, "calls", 0) + 1
    return cache.calls


@pytest.mark.simulated_gpu
def test_graphs_give_way_where_they_would_fail_or_differ(tmp_path):
    with simulated_gpus():
        ((waited, differed),) = on_ranks(_with_each_fault, tiny_hf(tmp_path / "model", num_hidden_layers=1))
    assert "called a synchronizing CUDA operation" in waited
    assert "gave another result on a trial input" in differed


def _with_each_fault(generator):
    return [_with_a_fault(fault, generator) for fault in ("a wait", "a step on the host")]
