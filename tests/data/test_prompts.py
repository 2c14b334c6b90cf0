"""Rows that are a prompt alone, and the prompt of every other row."""

import pytest

from tests.data.helpers import (
    AGENT,
    call,
    turns,
)

RULE, ASK, OAK = turns(("system", "Be brief"), ("user", "A tree?"), ("assistant", "Oak"))
CALLED = [ASK, {"role": "assistant", "content": "", "tool_calls": [call("find", kind="tree")]}, *turns(("tool", "oak"))]
TOOLS = [{"type": "function", "function": {"name": "find"}}]


def prompts(samples):
    return [(prompt.tokens.tolist(), prompt.alone) for at in range(len(samples)) for prompt in samples.prompts(at)]


def unanswered(rows):
    return [row | {"labels": [-100] * len(row["input_ids"])} for row in rows]


def lists(samples):
    return [{name: values.tolist() for name, values in sample.items()} for sample in samples]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    ("row", "messages"),
    [
        *(({column: "A tree?"}, [ASK]) for column in ("prompt", "instruction", "input", "question", "problem")),
        ({"prompt": [RULE, ASK]}, [RULE, ASK]),
        ({"instruction": "Name", "input": "a tree", "context": "oaks"}, turns(("user", "Name\n\na tree\n\noaks"))),
        ({"question": "A tree?", "system": "Be brief", "history": [["A tree?", "Oak"]]}, [RULE, ASK, OAK, ASK]),
        ({"messages": [ASK]}, [ASK]),
        ({"messages": [ASK, OAK | {"content": ""}]}, [ASK]),
        ({"conversations": [{"from": "human", "value": "A tree?"}]}, [ASK]),
        ({"messages": CALLED, "tools": TOOLS}, CALLED),
        ({"prompt": "A tree?", "completion": ""}, [ASK]),
        ({"instruction": "A tree?", "input": "", "output": " "}, [ASK]),
    ],
)
def test_every_shape_gives_the_prompt_that_a_server_would_build(show, tokenizer, row, messages, suffix):
    result = show(row, suffix=suffix, answer_room=8, chat_template=AGENT)
    ids = tokenizer.apply_chat_template(messages, row.get("tools"), chat_template=AGENT, add_generation_prompt=True)
    assert (prompts(result.data.sequences), result.warnings) == ([(ids, True)], "")
    assert result.data.prompts_alone and result.data.has_answers == (len(messages) > 2)
    assert tokenizer.convert_ids_to_tokens(result.data.stop_token_ids) == ["<|im_end|>", "</s>"]
