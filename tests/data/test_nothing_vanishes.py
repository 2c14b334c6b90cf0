"""Random conversations, in random shapes, templates and file formats. Each piece of text is a word of its own."""

import itertools
import json
import random
import re

import pytest

from nemo_kd.errors import UserError
from tests.data.helpers import call

# The words of a message that may stand for a piece which isn't in the example, by the piece's kind.
NAMED_BY = {
    "rule": "system prompt",
    "ask": "user's turn",
    "say": "an answer",
    "aside": "an answer",
    "think": "reasoning",
    "argument": "tool call|an answer",
    "result": "tool's result",
    "tool": "`tools`",
    "passage": "context",
    "remark": "remark",
    "extra": "extra",
    "spurned": "rejected",
}
COUNTED = ("say", "think", "argument")
NOISE = ["", "", " café 日本語", ' "quoted"\\', "\n\n  indented", " 4", " {{ x }} <b>"]


def random_template(rng):
    content = rng.choice(["m.content", "m.content | trim", "m.content.split('</think>')[-1]"])
    field = rng.choice([None, "reasoning_content", "thinking"])
    when = rng.choice(["true", "loop.last", "'user' not in messages[loop.index:] | map(attribute='role')"])
    arguments = rng.choice([None, "c.function.arguments | tojson", "'' + c.function.arguments", "''"])
    body = f"{{% if m.{field} and {when} %}}({{{{ m.{field} }}}}){{% endif %}}" if field else ""
    body += f"{{{{ {content} }}}}"
    if arguments:
        body += "{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }} {{ " + arguments + " }}{% endfor %}"
    body += "<|im_end|>"
    if rng.random() < 0.25:
        tagged = "{% generation %}" + body + "{% endgeneration %}"
        body = "{% if m.role == 'assistant' %}" + tagged + "{% else %}" + body + "{% endif %}"
    shown = rng.choice(["true"] * 4 + ["m.role != 'system'", "m.role != 'tool'", "loop.revindex <= 2"])
    return (
        rng.choice(["", "{% if tools %}{{ tools | tojson }}{% endif %}"])
        + f"{{% for m in messages %}}{{% if {shown} %}}<|im_start|>{{{{ m.role }}}} {body}{{% endif %}}{{% endfor %}}"
        + "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
    )


def random_row(rng, word):
    def answer(kind):
        turn = {"role": "assistant", "content": word(kind)} | ({"loss": False} if kind == "aside" else {})
        spelling = rng.choice([None, None, "inline", "reasoning_content", "thinking", "reasoning"])
        if spelling and kind == "say":
            thought = word("think")
            turn |= (
                {"content": f"<think>{thought}</think>{turn['content']}"}
                if spelling == "inline"
                else {spelling: thought}
            )
        return turn | ({"remark": word("remark")} if rng.random() < 0.2 else {})

    shape = rng.choice(["messages", "sharegpt", "completion", "chosen", "alpaca"])
    row = {"extra": word("extra")} if rng.random() < 0.4 else {}
    row |= {"system": word("rule")} if rng.random() < 0.3 else {}
    if shape == "alpaca":
        columns = rng.choice([("instruction", "output"), ("question", "answer"), ("prompt", "response")])
        row |= dict(zip(columns, (word("ask"), word("say")), strict=True)) | {"context": word("passage")}
        return row | ({"reasoning": word("think")} if rng.random() < 0.5 else {})
    chat = [{"role": "system", "content": word("rule")}] if rng.random() < 0.3 else []
    is_whole = shape in ("messages", "sharegpt")
    for _ in range(rng.randrange(3)):
        chat += [
            {"role": "user", "content": word("ask")},
            answer(rng.choice(["say", "aside"]) if is_whole else "aside"),
        ]
    chat.append({"role": "user", "content": word("ask")})
    if is_whole and rng.random() < 0.5:
        made = call("find", what=word("argument"))
        as_text = made["function"] | {"arguments": json.dumps(made["function"]["arguments"])}
        spellings = [{"tool_calls": [made]}, {"function_call": as_text}]
        spellings += [{"role": "function_call", "content": json.dumps(made["function"], ensure_ascii=False)}]
        chat += [
            {"role": "assistant", "content": ""} | rng.choice(spellings),
            {"role": "tool", "content": word("result")},
        ]
        row["tools"] = [{"type": "function", "function": {"name": "find", "description": word("tool")}}]
    last = answer("say")
    if shape == "sharegpt":
        names = {"role": "from", "content": "value"}
        return row | {
            "conversations": [{names.get(key, key): each for key, each in turn.items()} for turn in [*chat, last]]
        }
    if shape == "chosen":
        return row | {"prompt": chat, "chosen": [last], "rejected": [{"role": "assistant", "content": word("spurned")}]}
    return row | ({"messages": [*chat, last]} if shape == "messages" else {"prompt": chat, "completion": [last]})


@pytest.mark.parametrize("seed", range(10))
def test_every_piece_of_text_is_in_the_example_or_named(show, seed):
    rng, numbers, lost = random.Random(seed), itertools.count(1000), 0

    def word(kind):
        return f"{kind}{next(numbers)}{rng.choice(NOISE)}"

    for _ in range(25):
        row, template = random_row(rng, word), random_template(rng)
        keys = {"chat_template": template, "split_turns": rng.random() < 0.3, "seq_length": 2048}
        keys["suffix"] = rng.choice([".jsonl", ".json", ".csv", ".parquet", ".hf", ".hf.parquet"])
        keys["reasoning"] = rng.choice(["auto", "auto", "inline", "as_given"])
        try:
            result = show(row, **keys)
        except UserError as error:
            accepted = re.findall(r"data\.accept_lost=(\w+)", str(error))
            assert accepted, (row, keys, error)
            result = show(row, accept_lost=accepted, **keys)
        text, told = "".join(result.texts), result.summary.partition("Training:")[0].partition("\n")[2]
        counted = " ".join(re.findall("⟦(.*?)⟧", text, re.DOTALL))
        is_whole = True
        for piece, kind in re.findall(r"(([a-z]+)\d{4})", json.dumps(row, ensure_ascii=False)):
            if piece in text:
                assert counted.count(piece) == (kind in COUNTED), (piece, row, keys, text)
            else:
                assert re.search(NAMED_BY[kind], told), (piece, row, keys, text, told)
                is_whole, lost = False, lost + 1
        # Among split turns, what one example shows may be missing from the next.
        assert keys["split_turns"] or not (is_whole and result.warnings), (row, keys, text)
    assert lost
