"""How often the host waits for the GPU in a training step, and how many copies pass between them."""

import pytest
import torch

from nemo_kd.portable import waits
from nemo_kd.portable.startup import import_megatron
from nemo_kd.verification.cases import (
    ACROSS,
    BLOCKS,
    CP,
    EXPERTS,
    FULL,
    GRANITE,
    HEADS,
    MAMBA,
    MIXED,
    OVERLAPPED,
    PACK,
    PP,
    ROWS,
    SAMPLED,
    SP,
    TWO,
    VPP,
    WHOLE,
    WINDOW,
    in_bf16,
)
from tests.gpu.steps import assert_within_budget, ledger_of_a_step
from tests.verification.matrix import STUDENTS

pytestmark = pytest.mark.stack
LAYERS = BATCHES = 4
# Megatron reads the count of tokens and the gradient's norm. We read the loss's sums, and that norm as NeMo logs it.
WAITS = 4
VOTE = 1  # whether to save or stop, among several ranks. It takes a copy each way.
ZERO = 1  # which NeMo sends as the loss of a stage before the last
COPIES = 7  # the sums, and six numbers that are logged. Beside them, each micro-batch is sent.
ROUNDS = 3  # of up to 16 decode steps, for the answers of this step
QUANTIZED = "student.quantize={} student.calibration_sequences=1"

BUDGETS = [
    (in_bf16("packed, pairs, recompute", 1, f"{MIXED} {PACK} {FULL}"), WAITS, COPIES + 1 + BATCHES + 3),
    (in_bf16("TP=2, SP x PP=2", 4, f"{SP} {PP}"), WAITS + VOTE + ZERO, COPIES + 2 * VOTE + ZERO + BATCHES),
    (in_bf16("int8", 1, QUANTIZED.format("int8")), WAITS, COPIES + BATCHES),
    (in_bf16("a teacher in transformers", 1, WHOLE), WAITS, COPIES + 1 + 2 * BATCHES),
    (in_bf16("a student in transformers", 1, f"{MIXED} {PACK} {FULL}", GRANITE), WAITS, COPIES + 1 + 2 * BATCHES + 3),
    # A grouped product takes each expert's count of tokens from the host.
    (in_bf16("experts", 1, "", HEADS | EXPERTS), WAITS + LAYERS * BATCHES, COPIES + 1 + BATCHES * (1 + 2 * LAYERS)),
    # The host sends each round's prompts and its plan, and reads its tokens, to see which answers have ended.
    (in_bf16("on-policy", 1, SAMPLED), WAITS + ROUNDS, COPIES + BATCHES + 3 * ROUNDS),
]
MORE_BUDGETS = [
    (in_bf16("a sharded teacher", 2, WHOLE), WAITS + VOTE, COPIES + 2 * VOTE + 1 + BATCHES),
    # The routers' loss is one more number to log.
    *(
        (in_bf16(name, 1, "", student), WAITS, COPIES + 2 * BATCHES + (name == "GPT-OSS"))
        for name, student in STUDENTS.items()
    ),
    (in_bf16("DP=2", 2, OVERLAPPED), WAITS + VOTE, COPIES + 2 * VOTE + BATCHES // 2),
    (
        in_bf16("VPP=2", 2, VPP),
        WAITS + VOTE + ZERO + 1,
        COPIES + 2 * VOTE + ZERO + 2 * BATCHES,
    ),  # for each of two chunks
    (in_bf16("CP=2", 2, CP), WAITS + VOTE, COPIES + 2 * VOTE + BATCHES),
    (in_bf16("CP=2, sliding window", 2, CP, HEADS | WINDOW), WAITS + VOTE, COPIES + 2 * VOTE + BATCHES),
    (in_bf16("torch's layers", 1, f"{PACK} trainer.local_layers=true", HEADS | WINDOW), WAITS, COPIES + BATCHES),
    (
        in_bf16("EP=2", 2, "parallel.ep=2", HEADS | EXPERTS),
        WAITS + VOTE + LAYERS * 2,
        COPIES + 3 + 2 * (1 + 5 * LAYERS),
    ),
    (in_bf16("a recorded teacher", 1, "teacher.logits=logits"), WAITS, COPIES + 3 * BATCHES),
    (in_bf16("an FP8 teacher", 1, BLOCKS), WAITS, COPIES + BATCHES),
    # Each teacher in a micro-batch gets its own tokens and its rows, and each logs one more number.
    (in_bf16("two teachers", 1, "", others=TWO), WAITS, COPIES + 2 + BATCHES + 3 * (BATCHES + 1)),
    (in_bf16("LoRA", 1, ROWS), WAITS, COPIES + BATCHES),
    (in_bf16("fp8", 1, QUANTIZED.format("fp8")), WAITS, COPIES + BATCHES),
    (in_bf16("Mamba", 1, "loss=jsd loss.top_p=0.8", MAMBA), WAITS, COPIES + BATCHES),
    (in_bf16("across tokenizers", 1, "", text=ACROSS), WAITS, COPIES + 1 + 6 * BATCHES),
]


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("case", "waits", "copies"),
    [
        pytest.param(*budget, marks=[pytest.mark.exhaustive] * (budget in MORE_BUDGETS), id=budget[0].name)
        for budget in BUDGETS + MORE_BUDGETS
    ],
)
def test_a_step_keeps_to_its_budget(case, waits, copies, tmp_path):
    ledger = ledger_of_a_step(case, tmp_path)
    assert_within_budget(ledger, waits, copies)
    if "trainer.local_layers" not in case.overrides and case.student not in (MAMBA, *STUDENTS.values()):
        assert {"fused_attn_bwd in the engine", "multi_tensor_adam in the engine"} <= set(ledger["kernel"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", [(8, False, False), (8, False, True), (4, False, False), (8, True, False)])
def test_rounding_without_a_wait_gives_modelopts_bits(dtype, form):
    as_modelopt = import_megatron("modelopt.torch.quantization.tensor_quant")._tensor_quant
    values = torch.randn(50, 3, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    values = values.abs() if form[1] else values
    ranges = 0.8 * values.abs().amax(-1, keepdim=True)
    ranges[0], ranges[1] = 0, 2**-24
    assert torch.equal(waits.round_to_integers(values, ranges, *form), as_modelopt(values, ranges, *form))


def test_sorting_without_a_wait_gives_megatrons_order():
    as_megatron = import_megatron("megatron.core.transformer.moe.moe_utils").permute
    tokens, weights = torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0))
    is_picked = weights >= weights.topk(2).values[:, -1:]
    options = {"probs": weights, "num_out_tokens": 18, "fused": False}
    ours = waits.sort_by_expert(None, tokens, is_picked, **options)
    torch.testing.assert_close(ours, as_megatron(tokens, is_picked, **options), atol=0, rtol=0)
