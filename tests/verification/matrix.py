"""The cases of the matrix, beyond those that `selftest` offers, and which of them `make test` runs."""

from dataclasses import replace

from nemo_kd.verification.cases import (
    ACROSS,
    BLOCKS,
    CAPPED,
    CASES,
    CP,
    ENDS,
    EXPERTS,
    FP8,
    FULL,
    GRANITE,
    LABELS,
    LORA,
    MAMBA,
    MIXED,
    OVERLAPPED,
    PACK,
    PAIRS,
    PP,
    ROWS,
    SAMPLED,
    SP,
    THREE,
    TOLD,
    TP,
    TWO,
    UNTIED,
    VPP,
    WHOLE,
    WIDE,
    Case,
    Text,
    in_bf16,
)
from tests.tiny import FOREIGN, LONG_ROPE, YARN
from tests.verification.features import combined

SAME_WIDTH = {"hidden_size": 32}
ON_LAYERS = "loss.layers=[decoder.layers.1,decoder.layers.4.mlp]"

MORE = [
    Case("logits from other layers", 2, f"{ON_LAYERS} balancer.alpha=0.5 {SP}", teacher=SAME_WIDTH),
    Case(
        "equal widths need no projection",
        2,
        f"pairs=final balancer=static balancer.hidden_weight=3 {PP}",
        teacher=SAME_WIDTH,
    ),
    Case(
        "a vocabulary that needs padding",
        2,
        f"loss=tvd loss.top_p=0.8 {TP}",
        student={"vocab_size": 51, "tie_word_embeddings": False},
    ),
    Case("a rank that holds only padding", 2, f"loss=reverse_kl balancer.alpha=0.5 {TP}", student={"vocab_size": 128}),
    Case("PP=4 x VPP=2, packed", 4, f"{PACK} parallel.pp=4 parallel.vpp=2 data.micro_batch_size=1"),
    Case("more stages than layers", 2, f"{PP} parallel.vpp=2", student={"num_hidden_layers": 2}),
    Case(
        "sliding window, packed, CP=2",
        2,
        f"{PACK} parallel.cp=2",
        student={"model_type": "mistral", "sliding_window": 4},
    ),
    Case("5 steps, matched", 2, f"balancer=matched balancer.kd_loss_scale=2 pairs=minitron {PP} {FULL}", steps=5),
    Case(
        "5 steps, DP=2, no overlap",
        2,
        f"{MIXED} parallel.overlap_grad_reduce=false parallel.overlap_param_gather=false",
        steps=5,
    ),
]

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 32}}
MORE += [
    Case("Llama 3's RoPE, packed", 1, f"{ENDS} {PACK}", student=LLAMA3, teacher=LLAMA3),
    Case("5 steps, warm-up and decay", 1, "optim.schedule=cosine optim.warmup_steps=2", steps=5),
]

QWEN_EXPERTS = {"model_type": "qwen3_moe", "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS |= {"moe_intermediate_size": 24}
GEMMA3 = {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 4, "sliding_window_pattern": 2}
GEMMA3 |= {"rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
LATER_WINDOWS = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
PHI3 = {"model_type": "phi3", "hidden_size": 32, "partial_rotary_factor": 0.5, "rope_scaling": LONG_ROPE}
PHI3 |= {"original_max_position_embeddings": 16}
FAMILIES = {
    "mistral": {"model_type": "mistral", "sliding_window": 4},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "nemotron": {"model_type": "nemotron"},
    "gpt2": {"model_type": "gpt2"},
    "qwen3_moe": QWEN_EXPERTS,
    "gemma2": CAPPED,
    "gemma3": GEMMA3,
    "phi3": PHI3,
    "smollm3, YaRN": {"model_type": "smollm3", "no_rope_layer_interval": 3, "rope_scaling": YARN},
    "qwen2_moe": QWEN_EXPERTS | SAME_WIDTH | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 40},
}
MORE += [Case(f"{name}, TP=2, SP x PP=2", 4, f"{ENDS} {SP} {PP}", 1, same, same) for name, same in FAMILIES.items()]
MORE += [
    Case(
        "qwen3_moe, EP=2 x CP=2", 2, f"{ENDS} {CP} parallel.ep=2 student.router_loss_weight=0.5", student=QWEN_EXPERTS
    ),
    Case("experts, TP=2, SP x EP=2", 4, f"{ENDS} {SP} parallel.ep=2", student=EXPERTS, teacher=EXPERTS),
    Case("experts into a dense student, EP=2", 2, f"{ENDS} parallel.ep=2", teacher=EXPERTS),
    Case("experts into a dense student, TP=2", 2, f"{ENDS} {TP}", teacher=EXPERTS),
    Case("5 steps, experts, interleaved x EP=2", 4, f"{ENDS} {VPP} parallel.ep=2", steps=5, student=EXPERTS),
    Case("5 steps, Mamba, DP=2, overlapped", 2, f"{ENDS} parallel.bucket_size=500", steps=5, student=MAMBA),
    Case("gemma2, packed, CP=2, recompute", 2, f"loss=jsd {PACK} {CP} {FULL}", student=CAPPED),
    Case(
        "gemma3, packed, interleaved, resumed",
        2,
        f"{PACK} {VPP}",
        4,
        GEMMA3,
        resumed_with=f"{TP} parallel.pp=1 parallel.vpp=1",
    ),
    Case("qwen2_moe, TP=2, SP x EP=2", 4, f"{ENDS} {SP} parallel.ep=2", student=FAMILIES["qwen2_moe"]),
    Case("LongRoPE's long factors", 1, student=PHI3 | {"original_max_position_embeddings": 4}, text=Text()),
    Case(
        "windows by layer, YaRN beside a norm", 1, ENDS, student=LATER_WINDOWS | {"rope_scaling": YARN, "head_dim": 8}
    ),
    Case("Mamba, CP=2", 2, f"{ENDS} {CP}", student=MAMBA),
    Case("a Mamba teacher, TP=2", 2, f"{ENDS} {TP}", teacher=MAMBA | {"num_heads": 20, "num_hidden_layers": 4}),
    Case("on-policy, experts, TP=2, SP x EP=2", 4, f"{SAMPLED} {SP} parallel.ep=2", student=EXPERTS),
    Case("on-policy, EP=2 x CP=2", 2, f"{SAMPLED} loss=skew_reverse_kl {CP} parallel.ep=2", student=QWEN_EXPERTS),
    Case("on-policy, Mamba, TP=2, SP", 2, f"{SAMPLED} {SP}", student=MAMBA),
    Case("on-policy, packed, VPP x DP=2", 4, f"{SAMPLED} {PACK} {VPP} data.micro_batch_size=1", 2, FAMILIES["gpt2"]),
    Case(
        "on-policy after steps without a teacher, PP=2",
        2,
        f"{SAMPLED} on_policy.start_step=2 on_policy.fraction=0.5 on_policy.ramp_steps=4 balancer.alpha=0 {PP}",
        steps=4,
    ),
]

MORE += [
    Case("LoRA, on-policy, packed, CP=2", 2, f"{LORA} {SAMPLED} {PACK} {CP} parallel.recompute=selective", 3),
    Case("LoRA, Gemma 2, PP=2 x VPP=2, recompute", 2, f"{LORA} {ENDS} {VPP} {FULL}", 3, CAPPED),
    Case(
        "token rows, tied, PP=2 x DP=2, resumed at TP=2 x PP=2",
        4,
        f"{ROWS} {LABELS} {PP} {OVERLAPPED}",
        5,
        resumed_with=SP,
    ),
    Case(
        "token rows, untied, on-policy, DP=2, resumed at PP=2",
        2,
        f"{ROWS} {SAMPLED} {OVERLAPPED}",
        4,
        UNTIED,
        resumed_with=PP,
    ),
    Case("token rows, Gemma 2, on-policy, PP=2 x VPP=2, recompute", 2, f"{ROWS} {SAMPLED} {VPP} {FULL}", 3, CAPPED),
    Case("token rows on one rank of TP=2, packed", 2, f"{LORA} student.lora.tokens=[7] {LABELS} {PACK} {TP}", 3),
    Case("token rows, across tokenizers, CP=2", 2, f"{ROWS} {CP}", 3, text=Text(teacher="pieces")),
    in_bf16("token rows, resumed", 1, f"{ROWS} {LABELS}", steps=4, resumed_with="", tolerance=0.025),  # as "bf16, LoRA"
    Case("LoRA beside experts, EP=2", 2, f"{LORA} {ENDS} parallel.ep=2", 3, EXPERTS),
]
MORE += [Case(f"{name} teaches", 1, "balancer.alpha=0.7", teacher=settings) for name, settings in FOREIGN.items()]
MORE += [
    Case("a teacher in transformers, DP=2", 2, WHOLE, teacher=CAPPED),
    Case("a teacher in transformers, TP=2", 2, f"{WHOLE} {TP} loss=jsd", student={"vocab_size": 128}, teacher=CAPPED),
    Case("a teacher in transformers, PP=2", 2, f"{WHOLE} {PP}", teacher=CAPPED),
    Case("a teacher in transformers, CP=2", 2, f"{WHOLE} {CP}", teacher=CAPPED),
    Case("a teacher in transformers, packed, VPP x CP=2", 4, f"{WHOLE} {PACK} {VPP} {CP}", teacher=CAPPED),
    Case("a teacher in transformers, EP=2", 2, f"{WHOLE} parallel.ep=2", student=EXPERTS, teacher=CAPPED),
    Case("a recurrent teacher in transformers, packed", 1, f"{WHOLE} {PACK}", teacher=FOREIGN["mamba"]),
    Case(
        "a teacher in transformers, on-policy, PP=2", 2, f"{SAMPLED} teacher.backend=transformers {PP}", 2, {}, CAPPED
    ),
    Case("a Llama teacher changes its backend", 1, WHOLE, steps=5, resumed_with="teacher.backend=megatron"),
]

BACK = Text(student="pieces")
MORE += [
    Case("a teacher's own prompt, before plain text, CP=2", 2, f"{LABELS} {CP}", text=Text(chat=False, private=True)),
    Case("a teacher's own prompt, on-policy, packed, PP=2 x VPP=2", 2, f"{SAMPLED} {PACK} {VPP}", text=TOLD),
    Case("a teacher's own prompt, EP=2", 2, "parallel.ep=2", teacher=EXPERTS, text=TOLD),
    Case("across tokenizers, plain text, TP=2, SP", 2, f"loss.top_k=9 {SP}", text=Text(teacher="pieces", chat=False)),
    Case("across tokenizers, into pieces, plain text, PP=2", 2, PP, text=Text(student="pieces", chat=False)),
    Case("across tokenizers, into pieces, packed, CP=2", 2, f"balancer=matched {PACK} {CP}", text=BACK),
    Case("across tokenizers, on-policy, TP=2", 2, f"{SAMPLED} loss=reverse_kl {TP}", steps=2, text=ACROSS),
    Case(
        "across tokenizers, a teacher in transformers with its own prompt, TP=2",
        2,
        f"{WHOLE} {TP} {PACK}",
        teacher=CAPPED,
        text=Text(teacher="pieces", private=True),
    ),
]

# Families that only `transformers` runs, each with the kinds of layer that it has.
_HYBRID = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
# A head this narrow often gives about 0, and its norm then magnifies rounding: at the usual epsilon, `transformers` in
# fp32 is itself 2e-3 from float64.
_HYBRID |= {"rms_norm_eps": 0.01}
STUDENTS = {
    "Granite": GRANITE,
    "OLMo 2": FOREIGN["olmo2"],
    "LFM2": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8},
    "GPT-OSS": FOREIGN["gpt_oss"],
    "Qwen3.5": {"model_type": "qwen3_5_text", "head_dim": 32, "layer_types": ["linear_attention", "full_attention"] * 2}
    | _HYBRID,
    "Gemma 4": {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16, "sliding_window": 4}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True, "final_logit_softcapping": 2.0}
    | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
}
for _name, _student in STUDENTS.items():
    _in_bf16 = _student | ({"num_experts_per_tok": 4} if "num_experts_per_tok" in _student else {})
    _rate = "optim.lr=64e6" * (_name == "Qwen3.5")  # at the usual huge one, its rates of decay would overflow
    MORE += [
        Case(f"{_name} learns", 1, ENDS, student=_student),
        Case(f"{_name} learns, DP=2, packed", 2, f"{ENDS} {PACK} {FULL}", student=_student),
        Case(f"{_name} learns, on-policy, resumed", 1, SAMPLED, 3, _student, resumed_with=""),
        in_bf16(f"{_name} learns, packed", 1, f"{LABELS} {PACK} {_rate}", _in_bf16),
        Case(f"{_name} teaches, sharded, on pairs", 2, f"{ENDS} {PACK}", teacher=_student | {"num_hidden_layers": 4}),
    ]
MORE += [
    Case("pairs with a teacher in transformers, SP x CP=2", 4, f"{WHOLE} {PAIRS} {SP} {CP}"),
    Case(
        "token rows in transformers, Gemma 4",
        1,
        f"{ROWS} {LABELS}",
        3,
        STUDENTS["Gemma 4"] | {"num_kv_shared_layers": 0},
    ),
    Case("token rows in transformers, untied", 2, f"{ROWS} {MIXED}", 3, GRANITE | UNTIED),
]
MORE += [
    Case("two teachers, TP=2", 2, f"{LABELS} {TP} loss=jsd", others=TWO),
    Case("three teachers, PP=2", 2, f"{LABELS} {PP} data.micro_batch_size=4", others=THREE),
    Case("three teachers, TP=2, SP x DP=2, resumed", 4, f"{LABELS} {SP}", 4, others=THREE, resumed_with=""),
    Case("two teachers, one with experts, EP=2", 2, "parallel.ep=2", others={"b": EXPERTS}),
    Case(
        "two teachers, the rare one sharded in FP8",
        2,
        "teachers.b.real_quant_cfg=fp8_real_quant",
        others={"b": GRANITE},
    ),
    in_bf16("three teachers, DP=2", 2, LABELS, others=THREE),
    in_bf16("three teachers, TP=2 x PP=2", 4, f"{LABELS} {TP} {PP}", others=THREE),
    Case("FP8 experts, TP=2, SP x EP=2", 4, f"{BLOCKS} {SP} parallel.ep=2", teacher=EXPERTS | WIDE),
    Case("FP8 experts", 1, FP8, teacher=EXPERTS),
    Case("FP8 experts in transformers", 1, f"{WHOLE} {FP8}", teacher=EXPERTS),
    Case("an FP8 Mamba teacher, TP=2", 2, f"{BLOCKS} {TP}", teacher=MAMBA | {"num_heads": 20, "num_hidden_layers": 4}),
]


# Found by a search for few and cheap cases in which, with those below, every two features meet. When a feature is
# added, `test_pairs.py` lists the pairs that still need a case.
PAIRWISE = [
    "CP, EP, full recompute, transformers teacher, tvd, top-k, top-p, experts, token rows",
    "DP, CP, packed, full recompute, recorded teacher, own prompt, reverse_kl, labels, quantized",
    "DP, EP, packed, selective recompute, reverse_kl, top-p, pairs, experts, on-policy",
    "DP, EP, selective recompute, recorded teacher, own prompt, temperature, experts, FP8",
    "DP, EP, skew_reverse_kl, top-p, temperature, pairs, labels, Mamba, resumed",
    "DP, PP, EP, packed, selective recompute, bf16, tvd, top-k, pairs, matched, labels",
    "DP, PP, packed, own prompt, cross-tokenizer, tvd, static, quantized",
    "DP, SP, full recompute, transformers teacher, own prompt, skew_kl, top-k, matched, labels, experts",
    "DP, TP, EP, packed, selective recompute, skew_kl, top-p, pairs, static, labels, quantized",
    "DP, VPP, EP, packed, transformers teacher, cross-tokenizer, jsd, top-k, temperature, static, experts, "
    "token rows, resumed",
    "DP, VPP, no teacher",
    "PP, CP, EP, packed, selective recompute, transformers teacher, own prompt, cross-tokenizer, skew_reverse_kl, "
    "top-p, temperature, static, labels, experts",
    "PP, jsd, temperature, pairs, matched, labels, Mamba",
    "PP, packed, full recompute, own prompt, top-p, static, quantized, on-policy, FP8",
    "PP, recorded teacher, own prompt, skew_kl, temperature, Mamba, resumed",
    "SP, CP, EP, full recompute, jsd, top-p, temperature, pairs, matched, labels, quantized",
    "SP, CP, EP, packed, full recompute, no teacher, experts, token rows, resumed",
    "SP, CP, bf16, transformers teacher, own prompt, cross-tokenizer, jsd, top-k, top-p, temperature, static, Mamba",
    "SP, PP, transformers teacher, own prompt, cross-tokenizer, reverse_kl, top-k, top-p, temperature, static, "
    "labels, Mamba, FP8",
    "SP, VPP, selective recompute, recorded teacher, own prompt, tvd, temperature, static, experts, several teachers",
    "SP, packed, full recompute, transformers teacher, cross-tokenizer, skew_reverse_kl, top-k, top-p, quantized, "
    "on-policy",
    "TP, CP, transformers teacher, own prompt, cross-tokenizer, matched, labels, Mamba, several teachers",
    "TP, PP, selective recompute, no teacher, quantized",
    "TP, VPP, packed, selective recompute, recorded teacher, own prompt, skew_reverse_kl, matched, labels, token rows",
    "TP, packed, full recompute, cross-tokenizer, reverse_kl, top-k, temperature, labels, token rows, resumed",
    "TP, packed, selective recompute, bf16, transformers teacher, skew_reverse_kl, top-p, static, quantized",
    "transformers student, DP, EP, packed, full recompute, jsd, top-k, temperature, pairs, matched, labels, "
    "experts, resumed, FP8",
    "transformers student, DP, transformers teacher, own prompt, cross-tokenizer, reverse_kl, top-p, static, "
    "token rows, selective recompute, on-policy",
    "transformers student, recorded teacher, skew_kl, Mamba",
    "transformers student, no teacher, bf16",
    "transformers student, no teacher",
    "transformers student, skew_reverse_kl, FP8",
    "transformers student, tvd, several teachers",
    "SP, VPP, transformers teacher, pairs",
    "VPP, CP, EP, packed, full recompute, own prompt, cross-tokenizer, skew_kl, top-p, experts, token rows, "
    "on-policy, several teachers, FP8",
    "VPP, full recompute, transformers teacher, own prompt, cross-tokenizer, reverse_kl, matched, labels",
    "VPP, packed, full recompute, bf16, skew_kl, top-k, static, experts",
    "bf16, no teacher",
    "full recompute, bf16, recorded teacher, reverse_kl, static, FP8",
    "no teacher, Mamba",
    "selective recompute, recorded teacher, own prompt, jsd, temperature, quantized, resumed",
    "tvd, top-k, temperature, pairs, matched, labels, Mamba, on-policy, resumed, FP8",
    "served teacher, DP, EP, packed, selective recompute, reverse_kl, static, labels, token rows, on-policy, "
    "experts, own prompt, several teachers",
    "served teacher, SP, packed, full recompute, skew_reverse_kl, matched, labels, quantized, on-policy, resumed, "
    "several teachers",
    "served teacher, transformers student, forward_kl, labels, Mamba, own prompt",
    "served teacher, TP, CP, skew_kl, quantized",
    "served teacher, PP, jsd, static, labels, token rows, on-policy, own prompt, several teachers",
    "served teacher, SP, VPP, full recompute, tvd, token rows, on-policy, experts, own prompt",
    "served teacher, full recompute, transformers student, skew_kl, matched, labels, bf16, several teachers",
]
# These have a share of the pairs, and other families, uneven shapes, and layouts that change within a run.
ALSO_ON_EVERY_CHANGE = {
    *("PP=2, uneven student", "a vocabulary that needs padding", "5 steps, DP=2, overlapped", "granite teaches"),
    *("gpt_oss teaches", "gemma3, packed, interleaved, resumed", "LongRoPE's long factors", "Gemma 2"),
    *("on-policy, TP=2, top-p", "on-policy, PP=2 x VPP=2, greedy", "bf16, on-policy", "LoRA, full recompute, resumed"),
    *("LoRA with token rows, untied, TP=2, SP", "LoRA with token rows, tied, resumed from PP=2 at DP=2"),
    *("bf16, token rows, resumed", "three teachers, DP=2, on-policy", "an FP8 teacher in blocks, TP=2"),
    "two teachers, the rare one sharded in FP8",
    *(f"{name} learns, DP=2, packed" for name in STUDENTS),
}
MATRIX = {case.name: case for case in [*CASES, *MORE, *map(combined, PAIRWISE)]}
# Over its steps, `transformers` in fp32 is itself up to 2e-4 from float64.
SENSITIVE = "DP, EP, skew_reverse_kl, top-p, temperature, pairs, labels, Mamba, resumed"
MATRIX[SENSITIVE] = replace(MATRIX[SENSITIVE], tolerance=5e-4)
ON_EVERY_CHANGE = [MATRIX[name] for name in [*PAIRWISE, *ALSO_ON_EVERY_CHANGE]]
assert len(MATRIX) == len(CASES) + len(MORE) + len(PAIRWISE), "two cases share a name"
