"""The matrix. A case is one line: a name, the ranks that it needs, and the keys that it gives `train`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

TOKENS = 50  # both models have more rows, which are random and must take no part
STOP_TOKEN = 0
SYSTEM_PROMPT = "Be the teacher"

# They differ in all that a careless implementation would share: width, depth, padding, tying and RoPE.
STUDENT = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "vocab_size": 64,
    "tie_word_embeddings": True,
    "rope_theta": 10_000.0,
}
TEACHER = {
    "model_type": "llama",
    "num_hidden_layers": 5,
    "hidden_size": 40,
    "intermediate_size": 64,
    "vocab_size": 72,
    "tie_word_embeddings": False,
    "rope_theta": 500.0,
}


@dataclass(frozen=True)
class Text:
    """Text in the place of random ids, for a teacher that reads its own sequence. `texts.py` has the tokenizers."""

    student: str = "bytes"
    teacher: str = "bytes"
    chat: bool = True
    private: bool = False  # the teacher has a system prompt, and some rows have a context for it

    @property
    def keys(self) -> list[str]:
        keys = ["data.seq_length=64", f"teacher.cross_tokenizer={self.student != self.teacher}"]
        return keys + [f"teacher.system_prompt={SYSTEM_PROMPT}"] * self.private


@dataclass(frozen=True)
class Case:
    name: str
    ranks: int
    overrides: str = ""
    steps: int = 1  # one step checks each gradient; several check the weights that AdamW reaches
    student: Mapping[str, Any] = field(default_factory=dict)  # changes to STUDENT
    teacher: Mapping[str, Any] = field(default_factory=dict)
    # Further teachers by name, with the student's tokenizer. The first teacher is then `a`, and `teacher.*` its keys.
    others: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    bf16: bool = False
    resumed_with: str | None = None  # the run stops after two steps, and goes on with these further keys
    text: Text | None = None
    tolerance: float = 1e-4  # in bf16, where rounding decides, the least limit of the gradient's norm


# First stage to last, last to first, one layer in two pairs, and outputs from inside a layer.
PAIRS = (
    "pairs.layers=[[decoder.layers.0,decoder.layers.4],[decoder.layers.3,decoder.layers.0.input_layernorm,mse],"
    "[decoder.layers.0,decoder.final_layernorm],[decoder.layers.2.mlp.linear_fc2,decoder.layers.3.self_attention],"
    "[embedding,embedding]]"
)
LABELS = "balancer.alpha=0.7"
MIXED = f"{LABELS} {PAIRS}"
TP, SP, PP, CP = "parallel.tp=2", "parallel.tp=2 parallel.sp=true", "parallel.pp=2", "parallel.cp=2"
VPP, FULL, PACK = f"{PP} parallel.vpp=2", "parallel.recompute=full", "data.pack=true"
BIASES = {"attention_bias": True, "mlp_bias": True}
END_PAIRS = "pairs.layers=[[decoder.layers.0,decoder.layers.3],[decoder.final_layernorm,decoder.layers.1]]"
ENDS = f"{LABELS} {END_PAIRS}"
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"model_type": "mamba2", "num_heads": 16, "head_dim": 8, "state_size": 8, "n_groups": 2, "chunk_size": 8}
MAMBA |= {"expand": 4}  # the CUDA convolution wants a multiple of 8 channels on each rank
MAMBA |= {"tie_word_embeddings": False}  # `transformers` can't save it tied
# The fused attention kernels take heads of a multiple of 8 channels.
HEADS = {"head_dim": 16}
WINDOW = {"model_type": "mistral", "sliding_window": 4}
EVERY_EXPERT = EXPERTS | {"num_experts_per_tok": 4}  # rounding would otherwise change which ones are picked
CAPPED = {"model_type": "gemma2", "head_dim": 16, "sliding_window": 4}
CAPPED |= {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}
WHOLE = "teacher.backend=transformers balancer.alpha=0.7"
GRANITE = {"model_type": "granite", "logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5}
# With a small batch, prompts take the places of answers that have ended.
SAMPLED = "on_policy.fraction=1 on_policy.max_new_tokens=9 on_policy.batch_size=3"
ON_POLICY = f"{SAMPLED} loss=reverse_kl {PAIRS}"
OVERLAPPED = "parallel.bucket_size=3000"
# Its first matrices have a gradient only from the second step on, so its cases take several.
LORA = "student.lora.rank=3 student.lora.alpha=12"
ROWS = f"{LORA} student.lora.tokens=[0,7,31,32,49]"  # at TP=2, the second rank starts at 32
UNTIED = {"tie_word_embeddings": False}
NARROW = {"num_hidden_layers": 3, "hidden_size": 24, "vocab_size": 56, "head_dim": 8}
TWO: dict[str, Mapping[str, Any]] = {"b": NARROW}
THREE = TWO | {"c": GRANITE}
FP8, BLOCKS = "teacher.real_quant_cfg=fp8_real_quant", "teacher.real_quant_cfg=fp8_blockwise_real_quant"
WIDE = {"head_dim": 80, "intermediate_size": 208}  # at TP=2, the ranks share some blocks of 128
TOLD, ACROSS = Text(private=True), Text(teacher="pieces")


def in_bf16(name: str, ranks: int, overrides: str, student: Mapping[str, Any] = HEADS, **more: Any) -> Case:
    return Case(f"bf16, {name}", ranks, overrides, student=student, teacher=HEADS, bf16=True, **more)


CASES = (
    Case("one rank", 1),
    Case("another micro-batch size", 1, f"{MIXED} data.micro_batch_size=1"),
    Case("DP=2", 2, f"{MIXED} pairs.projection=per_pair"),
    Case("TP=2", 2, f"{MIXED} {TP}"),
    Case("TP=2, SP", 2, f"{MIXED} {SP}", student=BIASES),
    Case("PP=2", 2, f"{MIXED} {PP}"),
    Case("TP=2 x PP=2", 4, f"{MIXED} {TP} {PP}"),
    Case("PP=2 x VPP=2", 2, f"{MIXED} {VPP}"),
    Case("PP=2, uneven student", 2, f"balancer=matched pairs=minitron {PP}", student={"num_hidden_layers": 3}),
    Case("CP=2", 2, f"{MIXED} {CP}"),
    Case("full recompute", 1, f"{MIXED} {FULL}", student=BIASES),
    Case("selective recompute", 1, f"{MIXED} parallel.recompute=selective"),
    Case("PP=2 x VPP=2, full recompute", 2, f"{MIXED} {VPP} {FULL}"),
    Case("TP=2, SP x CP=2, full recompute", 4, f"{MIXED} {SP} {CP} {FULL}"),
    Case("packed", 1, f"{MIXED} {PACK} {FULL}"),
    Case("packed, TP=2, SP", 2, f"{MIXED} {PACK} {SP}"),
    Case("packed, PP=2", 2, f"{MIXED} {PACK} {PP}"),
    Case("packed, CP=2", 2, f"{MIXED} {PACK} {CP}"),
    Case("JSD, top-k, TP=2", 2, f"loss=jsd loss.temperature=2 loss.top_k=7 balancer=static pairs=final {TP}"),
    Case("no teacher in training, PP=2", 2, f"balancer.alpha=0 {PP}"),
    Case("experts", 1, ENDS, student=EXPERTS, teacher=EXPERTS),
    Case("Mamba", 1, ENDS, student=MAMBA),
    Case("experts, EP=2", 2, f"{ENDS} parallel.ep=2", student=EXPERTS, teacher=EXPERTS),
    Case("experts, TP=2, SP x PP=2, recompute", 4, f"{ENDS} {SP} {PP} {FULL}", student=EXPERTS, teacher=EXPERTS),
    Case("Mamba, TP=2, SP x PP=2", 4, f"{ENDS} {SP} {PP}", student=MAMBA),
    Case("5 steps, one rank", 1, MIXED, steps=5),
    Case("5 steps, DP=2, overlapped", 2, f"{MIXED} {OVERLAPPED}", steps=5),
    Case("5 steps, TP=2, SP", 2, f"{MIXED} {SP}", steps=5),
    Case("5 steps, PP=2 x VPP=2", 2, f"{MIXED} {VPP}", steps=5),
    Case("5 steps, CP=2", 2, f"{MIXED} {CP}", steps=5),
    Case("5 steps, PP=2 x DP=2, overlapped", 4, f"{MIXED} {PP} {OVERLAPPED}", steps=5),
    Case("resumed", 1, MIXED, steps=5, resumed_with=""),
    Case("resumed with torch's layers", 1, ENDS, steps=5, resumed_with="trainer.local_layers=true"),
    Case("experts, resumed with torch's layers", 1, ENDS, 5, EXPERTS, resumed_with="trainer.local_layers=true"),
    Case("resumed from DP=2 at TP=2", 2, f"{MIXED} checkpoint.async_save=true", steps=5, resumed_with=TP),
    Case("on-policy, one rank", 1, f"{ON_POLICY} {FULL}", student=WINDOW),
    Case("on-policy, TP=2, top-p", 2, f"{SAMPLED} on_policy.top_p=0.8 on_policy.temperature=0.7 loss=jsd {TP}"),
    Case("on-policy, TP=2, SP", 2, f"{ON_POLICY} {SP}", student=BIASES),
    Case("on-policy, PP=2 x VPP=2, greedy", 2, f"{SAMPLED} on_policy.temperature=0 pairs=final {VPP}"),
    Case("on-policy, packed, CP=2", 2, f"{ON_POLICY} {PACK} {CP}"),
    Case("on-policy, experts, EP=2", 2, f"{SAMPLED} loss=tvd parallel.ep=2", student=EXPERTS, teacher=EXPERTS),
    Case("on-policy, Mamba, PP=2 x CP=2", 4, f"{SAMPLED} loss=skew_kl {PP} {CP}", student=MAMBA),
    Case("on-policy, 5 steps, one rank", 1, ON_POLICY, steps=5),
    Case("on-policy, 5 steps, PP=2 x DP=2, overlapped", 4, f"{ON_POLICY} {PP} {OVERLAPPED}", steps=5),
    Case("on-policy, resumed from DP=2 at TP=2, SP", 2, ON_POLICY, steps=5, resumed_with=SP),
    Case("on-policy in turns, resumed", 1, f"{ON_POLICY} on_policy.fraction=0.5 balancer=matched", 5, resumed_with=""),
    Case("a teacher in transformers", 1, f"{WHOLE} {PACK}", teacher=CAPPED),
    Case("a teacher in transformers, TP=2, SP x PP=2", 4, f"{WHOLE} {SP} {PP}", teacher=CAPPED),
    Case("bf16, a teacher in transformers", 1, WHOLE, student=HEADS, teacher=CAPPED, bf16=True),
    Case("a student in transformers, packed", 1, f"{MIXED} {PACK} {FULL}", student=GRANITE),
    Case("both in transformers, DP=2, resumed", 2, f"{WHOLE} {PAIRS}", 4, GRANITE, resumed_with=""),
    in_bf16("a student in transformers", 1, f"{ENDS} {PACK}", GRANITE),
    Case("a teacher's own prompt, packed", 1, f"{LABELS} {PACK}", text=TOLD),
    Case("a teacher's own prompt, TP=2, SP x PP=2", 4, f"{LABELS} {SP} {PP}", text=TOLD),
    Case("across tokenizers", 1, text=ACROSS),
    Case("across tokenizers, TP=2 x PP=2", 4, f"{LABELS} loss=jsd loss.temperature=2 {TP} {PP}", text=ACROSS),
    Case("two teachers, DP=2", 2, LABELS, others=TWO),
    Case("two teachers, PP=2", 2, f"{LABELS} {PP}", others=TWO),
    Case("three teachers, packed", 1, f"{LABELS} {PACK}", others=THREE),
    Case("three teachers, DP=2, on-policy", 2, f"{SAMPLED} loss=reverse_kl", 2, others=THREE),
    Case("three teachers, one across tokenizers, TP=2 x PP=2", 4, f"{LABELS} {TP} {PP}", others=THREE, text=ACROSS),
    in_bf16("two teachers", 1, LABELS, others=TWO),
    Case("an FP8 teacher", 1, f"{MIXED} {FP8}"),
    Case("an FP8 teacher in blocks, TP=2", 2, f"{LABELS} {BLOCKS} {TP}", teacher=WIDE),
    Case("an FP8 teacher in transformers, DP=2", 2, f"{WHOLE} {BLOCKS}", teacher=WIDE),
    in_bf16("an FP8 teacher", 1, f"{LABELS} {BLOCKS}"),
    Case("Gemma 2", 1, ENDS, student=CAPPED, teacher=CAPPED),
    # With biases, Adam's steps magnify rounding so much that `transformers` in fp32 is itself up to 3e-4 from float64.
    # One adapter's gradient that is 1% too large shows as 7e-3.
    Case("LoRA, full recompute, resumed", 1, f"{LORA} {MIXED} {FULL}", 5, BIASES, resumed_with="", tolerance=1e-3),
    Case("LoRA, TP=2, SP", 2, f"{LORA} {MIXED} {SP}", 3, BIASES, tolerance=1e-3),
    Case("LoRA, PP=2", 2, f"{LORA} {MIXED} {PP}", 3),
    Case("LoRA, resumed from DP=2 at TP=2", 2, f"{LORA} {LABELS} {OVERLAPPED}", 5, resumed_with=TP),
    Case("LoRA with token rows, untied, TP=2, SP", 2, f"{ROWS} {MIXED} {SP}", 3, UNTIED),
    Case(
        "LoRA with token rows, tied, resumed from PP=2 at DP=2",
        2,
        f"{ROWS} {MIXED} {PP}",
        5,
        resumed_with=f"parallel.pp=1 {OVERLAPPED}",
    ),
    # With adapters, the gradient's norm in `transformers` is 0.1% to 2.5% off, so one run of it sets no sound limit.
    in_bf16("LoRA", 1, f"{LORA} {LABELS}", steps=3, tolerance=0.025),
    in_bf16("Gemma 2", 1, LABELS, CAPPED),
    in_bf16("across tokenizers", 1, LABELS, text=ACROSS),
    in_bf16("on-policy", 1, SAMPLED),
    in_bf16("one rank", 1, "balancer.alpha=0.7"),
    in_bf16("pairs, full recompute", 1, f"{MIXED} {FULL}"),
    in_bf16("packed", 1, f"{ENDS} {PACK}"),
    in_bf16("packed, sliding window, selective recompute", 1, f"{PACK} parallel.recompute=selective", HEADS | WINDOW),
    in_bf16("sliding window", 1, ENDS, HEADS | WINDOW),
    in_bf16("experts", 1, ENDS, HEADS | EVERY_EXPERT),
    in_bf16("resumed", 1, f"{ENDS} checkpoint.async_save=true", steps=5, resumed_with=""),
    in_bf16("CP=2", 2, f"{ENDS} {CP}"),
    in_bf16("CP=2, sliding window", 2, f"{ENDS} {CP}", HEADS | WINDOW),
    in_bf16("TP=2, SP x PP=2", 4, f"{ENDS} {SP} {PP}"),
    in_bf16("resumed, DP=2, overlapped", 2, f"{ENDS} {OVERLAPPED}", steps=5, resumed_with=""),
)
