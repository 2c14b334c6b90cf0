"""The features that must meet in pairs: how a case gets each one, and how to tell which a case has."""

from nemo_kd.architecture.families import FAMILIES
from nemo_kd.config.objective import DIVERGENCES
from nemo_kd.verification import cases
from nemo_kd.verification.cases import Case, Text

TOP_K = 12
RECORDED = f"teacher.logits=logits record.kind=top_k record.k={TOP_K}"
SERVED = f"teacher.path=null teacher.url=http://127.0.0.1:1 teacher.top_k={TOP_K}"  # `holding` starts the server
KEYS = {
    "DP": cases.OVERLAPPED,
    "TP": cases.TP,
    "SP": cases.SP,
    "PP": cases.PP,
    "VPP": cases.VPP,
    "CP": cases.CP,
    "EP": "parallel.ep=2",
    "packed": cases.PACK,
    "full recompute": cases.FULL,
    "selective recompute": "parallel.recompute=selective",
    "transformers student": "student.backend=transformers",
    "Megatron teacher": "",
    "transformers teacher": "teacher.backend=transformers",
    "recorded teacher": RECORDED,
    "served teacher": SERVED,
    "FP8": cases.BLOCKS,
    "no teacher": "teacher.path=null balancer.alpha=0",
    **{name: f"loss={name}" for name in DIVERGENCES},
    "top-k": f"loss.top_k={TOP_K}",
    "top-p": "loss.top_p=0.6",
    "temperature": "loss.temperature=2",
    **{name: f"balancer={name}" for name in ("dynamic", "static", "matched")},
    "labels": cases.LABELS,
    "pairs": cases.PAIRS,
    "LoRA": f"{cases.LORA} student.lora.tokens=[]",
    "token rows": cases.ROWS,
    "quantized": "student.quantize=int4 student.calibration_sequences=1",
    "on-policy": cases.SAMPLED,
    # These come from the models, the data, or the way that the case is run.
    **dict.fromkeys(["experts", "Mamba", "own prompt", "cross-tokenizer", "bf16", "resumed"], ""),
    "several teachers": "",  # the other features are then those of the first
}
# A run has at most one of each group. TP is without sequence parallelism, and PP without interleaving.
ALTERNATIVES = [
    {"TP", "SP"},
    {"PP", "VPP"},
    {"full recompute", "selective recompute"},
    {"Megatron teacher", "transformers teacher", "recorded teacher", "served teacher", "no teacher"},
    {"several teachers", "no teacher"},
    {*DIVERGENCES, "no teacher"},
    {"dynamic", "static", "matched", "no teacher"},
    {"experts", "Mamba"},
]


def combined(name):
    """The case with these features, such as "TP, packed, jsd"."""
    has = set(name.split(", "))
    keys = KEYS | ({"labels": ""} if has & {"matched", "no teacher"} else {})
    student, teacher = (
        dict(cases.HEADS),
        dict(cases.CAPPED if "transformers teacher" in has and "pairs" not in has else cases.HEADS),
    )
    experts = cases.EVERY_EXPERT if "bf16" in has else cases.EXPERTS
    if has & {"experts", "Mamba"}:
        student |= experts if "experts" in has else cases.MAMBA
    if "transformers student" in has:
        keys["DP"] = ""
        student |= {"n_groups": 1} if "Mamba" in has else {}  # with more, its norm on a CPU is not that of its kernels
    if "EP" in has and not has & {"transformers teacher", "recorded teacher", "served teacher", "no teacher"}:
        teacher |= experts
    if has & {"experts", "Mamba", "EP"}:  # their layers have other parts
        keys["pairs"] = cases.END_PAIRS
    if "quantized" in has and has & {"TP", "SP"}:  # each rank needs whole blocks of 128
        student |= {"head_dim": 64, "intermediate_size": 256}
    if "bf16" in has:  # rounding would otherwise change which entries the recording keeps
        keys["recorded teacher"] += f" record.k={cases.TOKENS - 1}"
        keys["served teacher"] += f" teacher.top_k={cases.TOKENS - 1}"
    if {"VPP", "DP"} <= has:  # a step's 4 sequences, if packed, must go round both
        keys["DP"] += " data.micro_batch_size=1"
    if in_turns := {"on-policy", "labels"} <= has:  # only the other steps have labels
        keys["on-policy"] += " on_policy.fraction=0.5"
    is_across = "cross-tokenizer" in has
    text = Text(teacher="pieces" if is_across else "bytes", private="own prompt" in has)
    return Case(
        name,
        ranks=2 ** len(has & {"DP", "TP", "SP", "PP", "VPP", "CP"}),
        overrides=" ".join(keys[feature] for feature in name.split(", ")),
        steps=3 if in_turns or has & {"LoRA", "token rows", "resumed"} else 1,
        student=student,
        teacher=teacher,
        others=cases.TWO if "several teachers" in has else {},
        bf16="bf16" in has,
        resumed_with="" if "resumed" in has else None,
        text=text if is_across or text.private else None,
    )


def keys_of(case):
    return dict(
        override.split("=", 1) for override in [*(case.text.keys if case.text else ()), *case.overrides.split()]
    )


def features_of(case):
    """From its keys and its models, whatever it is called."""
    keys, student = keys_of(case), case.student.get("model_type")
    tp, pp, vpp, cp, ep = (int(keys.get(f"parallel.{axis}", 1)) for axis in ("tp", "pp", "vpp", "cp", "ep"))
    share_on_policy = float(keys.get("on_policy.fraction", 0))
    has_labels = keys.get("balancer") == "matched" or float(keys.get("balancer.alpha", 1)) < 1
    has_teacher = keys.get("teacher.path") != "null" or "teacher.url" in keys
    is_live = has_teacher and not {"teacher.logits", "teacher.url"} & set(keys)
    is_native = case.teacher.get("model_type", "llama") in ("llama", "mixtral", "gemma2")
    in_megatron = is_native and keys.get("teacher.backend") != "transformers"
    found = {
        "DP": case.ranks > tp * pp * cp,
        "SP" if keys.get("parallel.sp") == "true" else "TP": tp > 1,
        "VPP" if vpp > 1 else "PP": pp > 1,
        "CP": cp > 1,
        "EP": ep > 1,
        "packed": keys.get("data.pack") == "true",
        f"{keys.get('parallel.recompute')} recompute": "parallel.recompute" in keys,
        "Megatron teacher" if in_megatron else "transformers teacher": is_live,
        "transformers student": keys.get("student.backend") == "transformers" or (student or "llama") not in FAMILIES,
        "recorded teacher": "teacher.logits" in keys,
        "served teacher": "teacher.url" in keys,
        "several teachers": bool(case.others),
        "FP8": "teacher.real_quant_cfg" in keys,
        "no teacher": not has_teacher,
        keys.get("loss", "forward_kl"): has_teacher,
        "top-k": "loss.top_k" in keys or keys.get("record.kind") == "top_k" or "teacher.top_k" in keys,
        "top-p": "loss.top_p" in keys,
        "temperature": "loss.temperature" in keys,
        keys.get("balancer", "dynamic"): has_teacher,
        "labels": has_labels and share_on_policy < 1,
        "pairs": "pairs" in keys or "pairs.layers" in keys,
        "LoRA": "student.lora.rank" in keys,
        "token rows": keys.get("student.lora.tokens", "[]") != "[]",
        "quantized": "student.quantize" in keys,
        "on-policy": share_on_policy > 0,
        "experts": "num_experts_per_tok" in case.student,
        "Mamba": student == "mamba2",
        "own prompt": "teacher.system_prompt" in keys,
        "cross-tokenizer": keys.get("teacher.cross_tokenizer") == "True",
        "bf16": case.bf16,
        "resumed": case.resumed_with is not None,
    }
    return {feature for feature, is_there in found.items() if is_there}
