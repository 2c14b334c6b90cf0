"""What the releases were given to write the archives in `stored/`. After a change here, run `write_stored.py`."""

import json
from pathlib import Path

from tests.data.helpers import AGENT, call, turns

RELEASES = ["06febca", "d5843d1"]
STORED = Path(__file__).with_name("stored")
WRITTEN_IN = Path("/tmp/released")  # stored configs name it, and 06febca's hash of a model covers it

# Trained weights don't compress, so the models are as small as can be.
TEACHER = {"num_hidden_layers": 3, "hidden_size": 16, "intermediate_size": 16}
STUDENT = TEACHER | {"num_hidden_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
WIDE_STUDENT = {"num_hidden_layers": 1, "intermediate_size": 32}  # for compressed weights

RECORDED = {"pairs": None, "student.path": None, "student.prune.num_layers": 2, "record.shard_size": 16}
QUANTIZED = {"student.quantize": "int8"}
FORMATS = {"hf": [], "nemo": [], "megatron": ["--tp", "2", "--pp", "3"]}
ANSWERING = ["--max-new-tokens", "4", "--batch-size", "1"]
SHORT = {"pairs": None, "trainer.max_steps": 2}


def job_in(folder):
    """The keys of a run whose every step sees other rows, and which has projections and a balancer to remember."""
    return {
        "teacher.path": folder / "teacher",
        "student.path": folder / "student",
        "data.path": folder / "rows.jsonl",
        "cache_dir": folder / "cache",
        "data.val_fraction": 0.1,
        "data.seq_length": 16,
        "data.global_batch_size": 4,
        "data.micro_batch_size": 2,
        "pairs": "minitron",
        "optim.lr": 0.01,
        "optim.eps": 1e-3,  # else rounding errors in tiny gradients become whole steps
        "trainer.max_steps": 6,
        "trainer.precision": "fp32",
        "trainer.accelerator": "cpu",
        "log.tensorboard": False,
    }


def resumed_runs(folder):
    """Each is stored after two steps, and as NAME_whole after all six."""
    return {"pairs": {}, "quantized": QUANTIZED, "recorded": RECORDED | {"teacher.logits": folder / "logits"}}


def short_runs(folder):
    """With keys that d5843d1 was the first to have."""
    awq = {"student.path": folder / "wide", "student.quantize": "int4_awq", "student.calibration_sequences": 2}
    return {"awq": SHORT | awq, "lora": SHORT | {"student.lora.rank": 2}, "kept": SHORT | {"checkpoint.keep_every": 1}}


def apart(folder):
    """Validation data that is given leaves no choice of rows, so a new run equals one of the release."""
    return {"data.val_path": folder / "val.jsonl", "data.val_fraction": 0}


def overlapping(folder):
    """Today, these rows are refused for their length, and the validation rows among them are not trained on."""
    return {"data.path": folder / "d", "data.val_path": folder / "d/val.jsonl", "data.val_fraction": 0}


TEMPLATES = {"usual": AGENT, "no_end_of_turn": AGENT.replace("<|im_end|>", "")}
ASK, ANSWER = turns(("user", "A tree?"), ("assistant", " Oak\n"))
CALLING = {"role": "assistant", "content": None, "tool_calls": [call("find", kind="tree")]}
READ_RIGHTLY = [
    {"messages": [*turns(("system", "Be brief")), ASK, ANSWER | {"weight": 0}, ASK, ANSWER], "id": 1},
    {"messages": [ASK, CALLING, *turns(("tool", "an oak")), ANSWER], "tools": [{"name": "find"}]},
    {"messages": [ASK, ANSWER | {"reasoning_content": "Hm."}]},
    {"instruction": "Name", "input": "a tree", "context": "a wood", "output": "Oak", "history": [["a", "b"]]},
    {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "position_ids": [0, 0, 1, 2]},
]
READ_WRONGLY = [
    ({"messages": [ASK, ANSWER | {"thinking": "Hm."}]}, {"reasoning": "as_given", "accept_lost": "reasoning"}),
    ({"question": "Who?", "context": "The porter.", "answer": "He"}, {"rename": {"context": None}}),
    ({"messages": [ASK, ANSWER | {"loss": False}, ASK, ANSWER]}, {"rename": {"loss": None}}),
    ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, {"rename": {"position_ids": None}}),
]
# Today's runs read these in another way, and those that were begun go on as they were.
READ_OTHERWISE_NOW = [
    {"messages": [ASK, ANSWER | {"prefix": True}, ANSWER], "finish_reason": "length", "privileged_context": "A wood"},
    {"prompt": [ASK, ANSWER], "completion": "s", "stop_token": "<|eot_id|>"},
    {"instructions": "Be brief", "input": json.dumps([ASK]), "output": "Oak"},
    {"messages": [ASK, {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Oak"}]}]},
    {"input_ids": [5, 6, 7], "messages": [ASK, ANSWER], "truncated": False},
]


def rows_of(release):
    """Each row, with the keys that today's code needs to read it as that release did."""
    cases = [(row, {}) for row in READ_RIGHTLY] + READ_WRONGLY
    return cases if release == "06febca" else [(row, {}) for row in [*(row for row, _ in cases), *READ_OTHERWISE_NOW]]
