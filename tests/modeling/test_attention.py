"""Attention within packed examples, against a dense mask in float64."""

import itertools
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_kd.errors import SlowPathWarning
from tests.ranks import run_ranks

pytestmark = pytest.mark.stack
HEADS, GROUPS, CHANNELS, LENGTH = 4, 2, 8, 24
# The lengths in each sequence. At CP=2 a part has 6 tokens, and at CP=3 it has 4.
PACKINGS = [[[24], [24]], [[6, 6, 12]], [[1, 1, 21, 1]], [[5, 9, 10], [24], [13, 4, 1, 6]]]


def dense(query, key, value, rows, reach):
    """[sequence, batch, heads, channels] in, with every score computed."""
    example = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    seen = (example[:, :, None] == example[:, None]) & (distance >= 0) & (distance <= (reach or len(query)))
    key, value = (tensor.repeat_interleave(query.size(2) // key.size(2), dim=2) for tensor in (key, value))
    scores = torch.einsum("qbhc,kbhc->bhqk", query, key) / query.size(-1) ** 0.5
    weights = scores.masked_fill(~seen[:, None], -torch.inf).softmax(-1)
    return torch.einsum("bhqk,kbhc->qbhc", weights, value).flatten(2)


def draw(rows):
    """The queries, the keys, the values, and the output's gradient. They are the same on every rank."""
    generator = torch.Generator().manual_seed(len(rows))
    shapes = [(HEADS, CHANNELS), (GROUPS, CHANNELS), (GROUPS, CHANNELS), (HEADS * CHANNELS,)]
    return [torch.randn(sum(rows[0]), len(rows), *shape, generator=generator, dtype=torch.float64) for shape in shapes]


def with_gradients(attend, tensors, *arguments):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors[:3]]
    output = attend(*leaves, *arguments)
    return [output, *torch.autograd.grad(output, leaves, tensors[3])]


def lengths_of(rows):
    return None if all(len(row) == 1 for row in rows) else torch.tensor([*itertools.chain(*rows)])


def make(kind, reach=None, dropout=0.0, **options):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer import TransformerConfig

    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(context_parallel_size=torch.distributed.get_world_size())
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HEADS * CHANNELS,
        num_attention_heads=HEADS,
        num_query_groups=GROUPS,
        attention_dropout=dropout,
        window_size=reach and (reach, 0),
        params_dtype=torch.bfloat16,
    )
    groups = SimpleNamespace(cp=parallel_state.get_context_parallel_group())
    return kind(config=config, layer_number=1, softmax_scale=None, pg_collection=groups, **options)


def _compare_with_dense():
    from nemo_kd.modeling.attention import Attention, context_slice

    def mine(tensors):
        place = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return [context_slice(tensor.movedim(0, -1), *place).movedim(-1, 0).contiguous() for tensor in tensors]

    for rows, reach in itertools.product(PACKINGS, [None, 1, 4, 11, 23]):
        with torch.inference_mode():  # as in Lightning's `validate`; the masks are kept for the next call
            make(Attention, reach)(*mine(draw(rows))[:3], lengths_of(rows))
        ours = with_gradients(make(Attention, reach), mine(draw(rows)), lengths_of(rows))
        assert_close(ours, mine(with_gradients(dense, draw(rows), rows, reach)), atol=1e-12, rtol=0)


@pytest.mark.parametrize("cp", [1, 2, 3])
def test_outputs_and_gradients_match_a_dense_mask(cp):
    run_ranks(_compare_with_dense, cp, on_gpu=False)


def _compare_halved_examples():
    from nemo_kd.modeling.attention import Attention

    for rows, reach in itertools.product([[[301]], [[5, 512, 260]]], [None, 200]):
        ours = with_gradients(make(Attention, reach), draw(rows), lengths_of(rows))
        assert_close(ours, with_gradients(dense, draw(rows), rows, reach), atol=1e-12, rtol=0)


def test_examples_that_a_cpu_takes_in_halves_match_a_dense_mask():
    run_ranks(_compare_halved_examples, 1, on_gpu=False)


class Kernels(TorchDispatchMode):
    """Notes the size of each call of the fused kernel, and whether it has a mask."""

    def __init__(self):
        super().__init__()
        self.calls, self.names = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        if function is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.calls.append((args[0].size(2), args[1].size(2), (kwargs or {}).get("attn_mask") is not None))
        return function(*args, **kwargs or {})


def _kernels_used(rows, reach):
    from nemo_kd.modeling.attention import Attention

    attention = make(Attention, reach)
    with Kernels() as kernels:
        with_gradients(attention, draw(rows), lengths_of(rows))
    return kernels.calls, kernels.names


def test_the_work_follows_the_examples_and_only_those_that_a_window_cuts_have_a_mask():
    ((calls, names),) = run_ranks(_kernels_used, 1, [[5, 9, 10], [8, 16]], 8, on_gpu=False)
    assert calls == [(5, 5, False), (9, 9, False), (10, 10, True), (8, 8, False), (16, 16, True)]
    assert "slice_backward" not in names


def _lengths(cases):
    from nemo_kd.modeling.batch import example_lengths

    found = []
    for positions, counted in cases:
        loss_mask = torch.arange(len(positions[0])) < torch.tensor(counted)[:, None]
        lengths = example_lengths(torch.tensor(positions), loss_mask)
        found.append(lengths if lengths is None else lengths.tolist())
    return found


def test_examples_start_where_positions_do_and_padding_goes_in_blocks():
    cases = [
        (([[0, 1, 2, 3], [0, 1, 2, 3]], [4, 2]), None),
        (([[0, 1, 0, 1], [0, 1, 2, 3], [0, 1, 2, 0]], [4, 0, 4]), [2, 2, 4, 3, 1]),
        (([[0, 1, 2, 3], [7, 8, 0, 1]], [4, 4]), [4, 2, 2]),  # a sequence that begins within a document
        (([[*range(100), *range(500)]], [130]), [100, 156, 256, 88]),
        (([[*range(100), *range(30), *[0] * 470]], [130]), [100, 156, 256, 88]),  # as NeMo's packed data is padded
    ]
    assert run_ranks(_lengths, 1, [case for case, _ in cases], on_gpu=False) == [[lengths for _, lengths in cases]]


class PlainKernel(torch.nn.Module):
    """Takes what Transformer Engine's attention takes in its `thd` layout, and draws a seed as that does."""

    def __init__(self, config, **_):
        super().__init__()
        self.reach = config.window_size and config.window_size[0]

    def get_extra_state(self):
        return torch.empty(0)

    def forward(self, query, key, value, attention_mask, attn_mask_type, packed_seq_params):
        from megatron.core import tensor_parallel

        layout, bounds = packed_seq_params, packed_seq_params.cu_seqlens_q
        assert (attention_mask, attn_mask_type.name, layout.qkv_format) == (None, "causal", "thd")
        assert all(tensor.dim() == 3 and tensor.is_contiguous() for tensor in (query, key, value))
        assert bounds.dtype == torch.int32 and bounds.equal(layout.cu_seqlens_kv)
        assert (bounds[0], bounds[-1]) == (0, len(query))
        assert bounds.diff().max() <= layout.max_seqlen_q == layout.max_seqlen_kv
        torch.rand(1)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            torch.rand(1)
        self.called_in_training = self.training
        inputs = (tensor[:, None].double() for tensor in (query, key, value))
        return self.attend(*inputs, [bounds.diff().tolist()])[:, 0].to(query.dtype)

    def attend(self, query, key, value, rows):
        return dense(query, key, value, rows, self.reach)


class CrossesExamples(PlainKernel):
    def attend(self, query, key, value, rows):
        return super().attend(query, key, value, [[len(query)]])


class SeesOneKeyTooMany(PlainKernel):
    def attend(self, query, key, value, rows):
        return dense(query, key, value, rows, self.reach + 1)


class HasAWrongGradient(PlainKernel):
    def attend(self, query, key, value, rows):
        return super().attend(query, 2 * key - key.detach(), value, rows)


class HasANanGradient(PlainKernel):
    def attend(self, query, key, value, rows):
        value.register_hook(lambda gradient: gradient * torch.nan)
        return super().attend(query, key, value, rows)


class Raises(PlainKernel):
    def attend(self, *_):
        raise ValueError("No backend is available")


def _use_kernels(kernels):
    """For each kernel, whether the layers use it, and the warnings that building them gave."""
    from megatron.core import tensor_parallel

    from nemo_kd.modeling.attention import Attention
    from nemo_kd.modeling.thd_attention import ThdAttention

    def generators():
        return torch.get_rng_state(), tensor_parallel.get_cuda_rng_tracker().get_states()

    make(Attention)
    outcomes = []
    for kernel, reach in kernels:
        before = generators()
        with warnings.catch_warnings(record=True) as warned, torch.no_grad():
            warnings.simplefilter("always")
            layers = [make(ThdAttention, reach, dropout=0.5, make_kernel=kernel).eval() for _ in range(2)]
        assert_close(generators(), before)
        assert layers[1].state_dict() == {}
        for rows in PACKINGS:
            ours = with_gradients(layers[1], draw(rows), lengths_of(rows))
            assert_close(ours, with_gradients(dense, draw(rows), rows, reach), atol=1e-12, rtol=0)
        used = [each.called_in_training for each in layers[1]._kernel] == [False]
        outcomes.append((used, [str(each.message) for each in warned if each.category is SlowPathWarning]))
    return outcomes


def test_a_sound_kernel_gets_the_examples_end_to_end():
    kernels = [(PlainKernel, None), (PlainKernel, 4)]
    assert run_ranks(_use_kernels, 1, kernels, on_gpu=False) == [[(True, []), (True, [])]]


def test_a_faulty_kernel_gives_way_with_one_warning():
    kernels = [(CrossesExamples, None), (SeesOneKeyTooMany, 4096), (HasAWrongGradient, None), (HasANanGradient, None)]
    (outcomes,) = run_ranks(_use_kernels, 1, [*kernels, (Raises, None)], on_gpu=False)
    assert [(used, len(texts)) for used, texts in outcomes] == [(False, 1)] * 5
    assert all("differed from it by" in text for _, (text,) in outcomes[:-1])
    assert outcomes[-1][1][0].endswith("failed on a small input: No backend is available.")


@pytest.mark.parametrize("keys", [600, 700], ids=["as many keys as queries", "earlier keys too"])
def test_capped_attention_over_several_blocks_of_queries(keys):
    from nemo_kd.modeling.attention import capped_attention

    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, *shape, 8, generator=generator) for shape in ((4, 600), (2, keys), (2, keys))]
    ours, exact = (
        [each.to(dtype).clone().requires_grad_() for each in inputs] for dtype in (torch.float32, torch.float64)
    )
    query, key, value = exact[0], *(each.repeat_interleave(2, 1) for each in exact[1:])
    seen = torch.ones(600, keys, dtype=torch.bool).tril(keys - 600)
    expected = (1.5 * (query @ key.mT * 0.7 / 1.5).tanh()).where(seen, -torch.inf).softmax(-1) @ value
    for mask in (None, seen):
        actual = capped_attention(*ours, mask, 1.5, 0.7)
        pairs = ((actual, ours), (expected, exact))
        results = [[out, *torch.autograd.grad(out.square().sum(), of, retain_graph=True)] for out, of in pairs]
        torch.testing.assert_close(*results, atol=1e-4, rtol=0, check_dtype=False)
