"""The dry run's estimate against the peak of the tensors on a GPU. `pytest -s` shows both."""

import json

import pytest
import transformers

from nemo_kd.verification.cases import BLOCKS
from nemo_kd.verification.trial import SMALL, Workload, measure, write_inputs

pytestmark = [pytest.mark.stack, pytest.mark.simulated_gpu]
# In each, another part is the largest: the logits, the layers' activations, or the weights with their optimizer.
LOGITS = SMALL._replace(precision="bf16")
DEEP = Workload(256, 4, (12, 256, 1024, 4, 2), (4, 384, 1024, 6, 2), 512, "bf16")
WIDE = Workload(64, 1, (3, 768, 2048, 6, 2), (3, 1024, 2048, 8, 2), 16384, "bf16")
CACHE = Workload(128, 1, (8, 128, 256, 8, 8), (2, 128, 256, 4, 2), 512, "bf16")
LARGE_TEACHER = Workload(64, 1, (2, 256, 512, 4, 2), (24, 512, 2048, 8, 2), 2048, "bf16")
LORA, ON_POLICY = "student.lora.rank=16", "on_policy.fraction=1"
SHARDED = "teacher.backend=transformers"
OTHERS = {
    "olmo2": {},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention"] * 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256},
    "qwen3_5_text": {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "gemma4_text": {"global_head_dim": 128, "vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32},
}
ON_EVERY_CHANGE = ("a student in transformers, deep", "plain, wide")
RUNS = {
    "plain, wide": (WIDE, 1, ""),
    "plain, deep": (DEEP, 1, ""),
    "plain, logits": (LOGITS, 1, ""),
    "LoRA, wide": (WIDE, 1, LORA),
    "LoRA, deep": (DEEP, 1, LORA),
    "LoRA, logits": (LOGITS, 1, LORA),
    "on-policy, many prompts": (CACHE, 1, f"{ON_POLICY} data.global_batch_size=48 data.micro_batch_size=3"),
    "on-policy, long answers": (LOGITS._replace(length=128, batch=8), 1, ON_POLICY),
    "fp32": (SMALL, 1, ""),
    "JSD": (LOGITS, 1, "loss=jsd"),
    "packed, pairs": (DEEP, 1, "data.pack=true pairs=minitron"),
    "torch's layers": (DEEP, 1, "trainer.local_layers=true"),
    "full recompute": (DEEP, 1, "parallel.recompute=full"),
    "selective recompute": (DEEP, 1, "parallel.recompute=selective"),
    "quantized, deep": (DEEP, 1, "student.quantize=int8 student.calibration_sequences=1"),
    "quantized, wide": (WIDE, 1, "student.quantize=int8 student.calibration_sequences=1"),
    "a teacher in transformers": (LOGITS, 1, "teacher.backend=transformers"),
    **{
        f"a student in transformers, {name}": (shape, 1, f"student.backend=transformers {keys}")
        for name, (shape, keys) in {
            "wide": (WIDE, ""),
            "deep": (DEEP, ""),
            "logits": (LOGITS, ""),
            "LoRA": (DEEP, LORA),
            "full recompute": (DEEP, "parallel.recompute=full"),
            "selective recompute": (DEEP, "parallel.recompute=selective"),
        }.items()
    },
    **dict.fromkeys(OTHERS, (DEEP, 1, "")),
    "a sharded teacher": (WIDE._replace(teacher=(12, 1024, 2048, 8, 2)), 2, f"{SHARDED} data.global_batch_size=2"),
    "an FP8 teacher": (LARGE_TEACHER, 1, BLOCKS),
    "an FP8 teacher in transformers": (LARGE_TEACHER, 1, f"{SHARDED} {BLOCKS}"),
    "a sharded FP8 teacher": (LARGE_TEACHER, 2, f"{SHARDED} {BLOCKS} data.global_batch_size=2"),
    "TP=2, SP": (LOGITS, 2, "parallel.tp=2 parallel.sp=true"),
    "PP=2": (DEEP, 2, "parallel.pp=2 data.global_batch_size=8"),
    "PP=2 x VPP=3": (DEEP, 2, "parallel.pp=2 parallel.vpp=3 data.global_batch_size=16"),
    "experts": (DEEP._replace(student=(4, 256, 256, 4, 2)), 1, ""),
    "experts, wide": (WIDE._replace(student=(2, 512, 1024, 4, 2), vocabulary=512), 1, ""),
    "CP=2": (LOGITS, 2, "parallel.cp=2"),
    "DP=2": (WIDE, 2, "data.global_batch_size=2"),
}


def with_prompts(shape, folder, answer):
    """Each row's answer fills its sequence."""
    write_inputs(shape, folder, steps=96 // shape.batch)
    rows = [json.loads(line)["input_ids"] for line in (folder / "rows.jsonl").read_text().splitlines()]
    labelled = ({"input_ids": ids, "labels": [-100] * (len(ids) - answer) + ids[-answer:]} for ids in rows)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in labelled))
    return f"on_policy.max_new_tokens={answer}"


def with_a_student(shape, folder, family, **changes):
    write_inputs(shape, folder, steps=2)
    dense = transformers.AutoConfig.from_pretrained(folder / "student").to_dict()
    sizes = {key: dense[key] for key in dense if key.startswith("num_") or key.endswith(("_size", "head_dim"))}
    config = transformers.AutoConfig.for_model(family, **sizes | changes, pad_token_id=None, eos_token_id=2)
    transformers.AutoModelForCausalLM.from_config(config, dtype=shape.dtype).save_pretrained(folder / "student")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in ON_EVERY_CHANGE)) for name in RUNS]
)
def test_the_plan_is_at_most_a_tenth_too_high_and_not_too_low(name, tmp_path):
    shape, ranks, keys = RUNS[name]
    if ON_POLICY in keys:
        keys += " " + with_prompts(shape, tmp_path, 2 if shape is CACHE else shape.length - 4)
    if name.startswith("experts"):
        with_a_student(shape, tmp_path, "mixtral", num_local_experts=8, num_experts_per_tok=4)
    if name in OTHERS:
        with_a_student(shape, tmp_path, name, **OTHERS[name])
    found = measure(shape, tmp_path, keys.split(), steps=2, ranks=ranks)
    print(f"\n{name}: {found.planned_gb:.3f} GB planned, {found.planned_gb / found.peak_gb - 1:+.1%} from the peak")
    assert found.peak_gb <= found.planned_gb <= 1.1 * found.peak_gb
