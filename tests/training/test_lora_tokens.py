"""A LoRA student learns the tokens that it is new to. The matrix holds their rows' gradients to float64."""

import json

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from nemo_kd.verification.inputs import write_model
from tests.tiny import tiny_hf
from tests.training.test_lora import LORA, check_with_peft
from tests.training_runs import run_train, tiny_job

WORDS = ["<eof>", "?", "ping", "pong", "hm", *(f"w{index}" for index in range(19))]
MARKS = ["<ask>", "<say>", "<over>", "<muse>", "<spare>"]
EOF, PING, PONG, ASK, SAY, OVER, MUSE, SPARE = map([*WORDS, *MARKS].index, ["<eof>", "ping", "pong", *MARKS])
TEMPLATE = (
    "{% for m in messages %}{{ '<ask>' if m.role == 'user' else '<say>' }}{{ m.content }}<over>{% endfor %}"
    "{{ '<say>' if add_generation_prompt else '' }}"
)
JOINED = TEMPLATE.replace("'<", "'<' ~ '")
CHAT = {"prompt": "ping", "completion": "pong"}
MUSING = CHAT | {"completion": "<muse> hm pong"}
TOKENIZED = {"input_ids": [ASK, PING, OVER, SAY, PONG, OVER], "labels": [-100] * 4 + [PONG, OVER]}
BASE = {"template": None, "end": "<eof>"}
OF_THE_TEMPLATE = "'<ask>', '<say>', '<over>'"
ON_POLICY = {"on_policy.fraction": 1, "on_policy.max_new_tokens": 4}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_in(folder, template=TEMPLATE, end="<over>", tied=False, change=None):
    """`change` gets each of its two vocabulary weights."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(["<eof>", *MARKS])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, chat_template=template)
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": len(tokenizer)}
    settings = {"model_type": "llama", "tie_word_embeddings": tied, "eos_token_id": tokenizer.eos_token_id}
    write_model(folder, sizes | settings, seed=len(folder.name), tokenizer=tokenizer)
    if change:
        model = AutoModelForCausalLM.from_pretrained(folder)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            change(layer.weight.data)
        model.save_pretrained(folder)
    return folder


def job_in(folder, row, teachers=TEMPLATE, **student):
    (folder / "data.jsonl").write_text(json.dumps(row) + "\n")
    return {
        "teacher.path": model_in(folder / "big", teachers),
        "student.path": model_in(folder / "small", **student),
        "data.path": folder / "data.jsonl",
        **{"data.seq_length": 16, "data.global_batch_size": 1, "data.val_fraction": 0, "log.tensorboard": False},
        **{"student.lora.rank": 2, "trainer.max_steps": 1, "trainer.precision": "fp32"},
    }


@torch.no_grad()
def chance_of_stopping(run, text, end):
    tokenizer, model = (each.from_pretrained(run / "hf") for each in (AutoTokenizer, AutoModelForCausalLM))
    stop, stops = tokenizer.convert_tokens_to_ids(end), model.generation_config.eos_token_id
    assert stop in (stops if isinstance(stops, list) else [stops])
    return model(torch.tensor([tokenizer.encode(text)])).logits[0, -1].softmax(-1)[stop]


@pytest.mark.stack
def test_a_base_student_whose_rows_are_all_the_same_learns_to_stop(build_case, tmp_path):
    built, _, own = build_case(31)
    keys = {"teacher.path": built / "model", "student.path": built / "student/model", "data.path": built / "data.jsonl"}
    keys |= {"data.seq_length": 200, "data.global_batch_size": 1, "data.val_fraction": 0, "log.tensorboard": False}
    run = run_train(tmp_path / "run", keys, own)
    assert chance_of_stopping(run, "<|user|>Hi.<|end|><|assistant|>ok", "<|end|>") > 0.5
    assert set(check_with_peft(run)["trainable_token_indices"]) == {"model.embed_tokens", "lm_head"}


@pytest.mark.stack
def test_a_tied_student_with_zero_rows_learns_to_stop_and_keeps_its_tokens_when_it_resumes(tmp_path):
    job = job_in(tmp_path, MUSING, **BASE, tied=True, change=lambda weight: weight[ASK:].zero_())
    job |= {"balancer.alpha": 0, "student.lora.targets": "linear_fc2", "optim.lr": 0.03, "optim.schedule": "constant"}
    run = run_train(tmp_path / "run", job, {"trainer.max_steps": 20})
    (tmp_path / "data.jsonl").write_text(json.dumps(CHAT) + "\n")  # for which a new run would leave <muse> frozen
    run_train(run, job, {"trainer.max_steps": 40, "resume.allow_changes": True})

    assert chance_of_stopping(run, "<ask> ping <over> <say> pong", "<over>") > 0.5
    assert check_with_peft(run)["trainable_token_indices"] == {"model.embed_tokens": [ASK, SAY, OVER, MUSE]}
    base, first = (AutoModelForCausalLM.from_pretrained(each) for each in (run / "base", job["student.path"]))
    assert_close(base.state_dict(), first.state_dict(), atol=0, rtol=0)
    assert "rows of 4 token(s)" in (run / "adapter/README.md").read_text()


@pytest.mark.stack
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "keys"),
    [("gpt2", {"parallel.tp": 2, "parallel.sp": True}), ("gemma3_text", {"parallel.pp": 2}), ("phi3", {})],
)
def test_hf_is_the_base_model_with_the_adapter_and_its_rows(family, keys, tmp_path):
    student = {"student.path": tiny_hf(tmp_path / family, family), "student.lora.tokens": "[a,9,40]"}
    config = check_with_peft(run_train(tmp_path / "run", tiny_job(tmp_path), LORA, student, keys))
    assert {tuple(tokens) for tokens in config["trainable_token_indices"].values()} == {(4, 9, 40)}


def same_as_spare(weight):
    weight[MUSE] = weight[SPARE] * 1.001


CHOICES = {
    "an instruct student": ({}, CHAT, {}, None),
    "one whose unused rows are untrained": ({"change": same_as_spare}, CHAT, {}, None),
    "one with another wording of the template": ({"template": "{# mine #}" + TEMPLATE}, CHAT, ON_POLICY, None),
    "one whose template puts the marks together": ({"template": JOINED}, CHAT, {}, None),
    "a base student on plain text": (BASE, {"text": "ping pong " * 40}, {}, None),
    "random rows": (BASE, CHAT, {}, OF_THE_TEMPLATE),
    "a base student that ships the template": ({"end": "<eof>"}, CHAT, {}, OF_THE_TEMPLATE),
    "a template with other marks": ({"template": TEMPLATE.replace("<say>", "<spare>")}, CHAT, {}, OF_THE_TEMPLATE),
    "tokenized rows": (BASE, TOKENIZED, {}, f"'<eof>', {OF_THE_TEMPLATE}"),
    "prompts alone": (BASE, {"prompt": "ping"}, ON_POLICY, f"'<eof>', {OF_THE_TEMPLATE}, '<muse>', '<spare>'"),
    "marks that the template puts together": ({"template": None, "teachers": JOINED}, CHAT, {}, OF_THE_TEMPLATE),
    "a row like another": ({"change": same_as_spare}, MUSING, {}, f"{OF_THE_TEMPLATE}, '<muse>'"),
    "a tiny row": ({"change": lambda weight: weight[MUSE].mul_(1e-3)}, MUSING, {}, f"{OF_THE_TEMPLATE}, '<muse>'"),
    "the user's": ({}, CHAT, {"student.lora.tokens": f"['<spare>',{PING}]"}, "'ping', '<spare>'"),
    "none, by the user's wish": (BASE, CHAT, {"student.lora.tokens": "[]"}, None),
}


@pytest.mark.parametrize(("student", "row", "keys", "names"), CHOICES.values(), ids=CHOICES)
def test_the_dry_run_names_the_tokens_whose_rows_train(student, row, keys, names, tmp_path, capsys):
    run_train(tmp_path / "run", job_in(tmp_path, row, **student), keys, {"dry_run": True})
    assert (f"output rows of {names}. " if names else "the adapters alone") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"student.lora.tokens": "[pang]"}, "is not among the 29 tokens"),
        ({"student.lora.tokens": "[29]"}, "is not among the 29 tokens"),
        ({"student.lora.tokens": "[]", "student.lora.rank": None}, "has no effect without student.lora.rank"),
    ],
)
def test_refusals(keys, message, tmp_path, capsys):
    run_train(tmp_path / "run", job_in(tmp_path, CHAT), keys, {"dry_run": True}, status=2)
    assert message in capsys.readouterr().err
