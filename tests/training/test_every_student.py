"""One step with a student of each causal family, beside the same step in plain `transformers`, an example at a time."""

import contextlib
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers

from nemo_kd.errors import RunError, UserError
from nemo_kd.verification.check import planned, train_quietly
from tests.every_family import SPAN, TOKENS, save_all, show
from tests.generation.helpers import write_rows
from tests.tiny import tiny_hf
from tests.training_runs import rows

# They fill two packed sequences. Some cross SPAN, and the id 0 is the families' padding.
EXAMPLES = [[(7 * row + 5 * at) % TOKENS for at in range(size)] for row, size in enumerate([SPAN + 9, 5, 12, 2, 30, 9])]
RATE = 16  # with this epsilon, Adam moves each weight by this many times its gradient
KEYS = f"""optim.lr={RATE}e6 optim.eps=1e6 optim.weight_decay=0 optim.clip_grad=0 optim.schedule=constant
    optim.warmup_steps=0 trainer.max_steps=1 trainer.precision=fp32 trainer.accelerator=cpu log.tensorboard=false
    log.samples=0 data.seq_length=48 data.pack=true data.val_fraction=0 data.micro_batch_size=2 data.global_batch_size=2
    student.backend=transformers""".split()


def _load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")
    model.set_experts_implementation("eager")
    for table in (each for each in model.modules() if getattr(each, "num_embeddings", 0) >= TOKENS):
        table.padding_idx = None
    return model


def _loss(student, teacher):
    total = 0
    for example in EXAMPLES:
        ids = torch.tensor([example[:-1]])
        ours = student(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, :, :TOKENS]
        total = total + F.kl_div(ours.double().log_softmax(-1), teacher(ids).logits[0].softmax(-1), reduction="sum")
    return total / sum(len(example) - 1 for example in EXAMPLES)


def _outcome(folder, teacher, data, out_dir):
    arguments = [*KEYS, f"student.path={folder}", f"teacher.path={teacher}", f"data.path={data}", f"out_dir={out_dir}"]
    try:
        plan = planned(arguments, 1)
        train_quietly(
            planned([*arguments, "student.router_loss_weight=0"], 1) if plan.shapes[0].num_experts else plan, 1
        )
    except UserError as error:
        return f"refused: {error}"
    except RunError as error:
        return f"crashed: {str(error).strip().splitlines()[-1]}"
    teacher, student = _load(teacher).requires_grad_(False), _load(folder)
    loss = torch.tensor(torch.nan)
    with contextlib.suppress(RuntimeError):
        (loss := _loss(student, teacher)).backward()
    if loss.isnan():  # a few families compute a part in fp32 whatever their type, and fail in float64
        (loss := _loss(student := _load(folder).float(), teacher)).backward()
    if rows(out_dir)[0]["loss"] != pytest.approx(loss.item(), rel=1e-4):
        return "wrong loss"
    before, after = (dict(_load(path).named_parameters()) for path in (folder, out_dir / "hf"))
    for name, weight in student.named_parameters():
        step = torch.zeros_like(weight) if weight.grad is None else RATE * weight.grad
        if not (before[name] - step - after[name]).abs().max() <= 1e-3 * step.abs().max().clamp(min=1e-2):
            return f"wrong gradient of {name}"
    return "right" if _settings(folder) == _settings(out_dir / "hf") else "wrong config"


def _settings(folder):
    def without_notes(values):
        return {key: value for key, value in values.items() if "dtype" not in key and key != "_name_or_path"}

    return json.loads((folder / "config.json").read_text(), object_hook=without_notes)


@pytest.mark.stack
@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_each_takes_the_right_step_or_is_refused(tmp_path):
    """`pytest -s` shows the families of each outcome."""
    transformers.logging.disable_progress_bar()
    teacher = tiny_hf(tmp_path / "teacher", tokens=TOKENS)
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": each, "labels": each} for each in EXAMPLES])
    outcomes = {}
    for family, folder in save_all(tmp_path / "models").items():
        outcomes[family] = _outcome(folder, teacher, data, tmp_path / "run")
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
    families = show(outcomes, tmp_path / "models")
    assert [outcome for outcome in families if outcome.startswith(("wrong", "crashed"))] == []
    assert len(families["right"]) >= 0.9 * len(outcomes)
