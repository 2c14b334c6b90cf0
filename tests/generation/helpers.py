import json

import torch
import transformers

from nemo_kd import generate
from tests.training_runs import on_this_machine


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_rows(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]]


def alone(prompts):
    return [{"input_ids": prompt, "labels": [-100] * len(prompt)} for prompt in prompts]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)


def greedy(model, prompt, limit, stops=(2,)):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": limit, "eos_token_id": list(stops), "pad_token_id": 0, "do_sample": False}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def command_line(model, data, out, *flags, keys=None):
    given = on_this_machine({"trainer.precision": "fp32"}, keys or {})
    return [str(each) for each in (model, *given, "--data", data, "--out", out, *flags)]


def run_generate(model, data, out, *flags, keys=None):
    assert generate.main(command_line(model, data, out, *flags, keys=keys)) == 0
    return read_rows(out)


def answers_in(rows):
    return [[label for label in row["labels"] if label != -100] for row in rows]
