"""A run or a recording belongs to its data's tokens, so there has to be a way to those that a release made."""

import json

import pytest

from nemo_kd.config.data import DataConfig
from nemo_kd.data import prepare_data
from nemo_kd.data.batching.holdout import Split
from tests.data.helpers import AGENT, call, jsonl, save_tokenizer, turns
from tests.released.conftest import run_with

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


@pytest.mark.parametrize("template", [AGENT, AGENT.replace("<|im_end|>", "")], ids=["usual", "no end of turn"])
def test_rows_give_the_tokens_of_the_release_unaided_or_with_the_keys_in_the_manual(release, tmp_path, template):
    cases = [(row, {}) for row in READ_RIGHTLY] + READ_WRONGLY
    tokenizer = save_tokenizer(tmp_path / "tokenizer", chat_template=template)
    if release.name != "06febca":
        cases = [(row, {}) for row in [*(row for row, _ in cases), *READ_OTHERWISE_NOW]]
    files = [str(jsonl(tmp_path / f"{number}.jsonl", [row] * 3)) for number, (row, _) in enumerate(cases)]
    stored = run_with(release, "print_fingerprints.py", str(tokenizer), str(tmp_path / "cache"), *files).split()

    def fingerprint(file, keys):
        inputs = {"teacher_tokenizer": tokenizer, "student_tokenizer": None, "vocab_size": 1000, "seed": 0}
        config, begun = DataConfig(path=file, **keys), Split(0.01, by_content=False)
        return prepare_data(config, cache_dir=tmp_path / "cache", begun=begun, **inputs).fingerprint

    for file, (row, keys), expected in zip(files, cases, stored, strict=True):
        assert fingerprint(file, keys) == expected, row
        assert not keys or fingerprint(file, {}) != expected, row
