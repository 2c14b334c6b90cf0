"""Holding a case of the matrix to float64."""

import contextlib
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from nemo_kd import record
from nemo_kd.checkpoints import open_model, write_hf
from nemo_kd.config.objective import LossConfig
from nemo_kd.verification import formulas
from nemo_kd.verification.check import arguments_for, check, train_as_the_command, write_inputs
from nemo_kd.verification.reference import Reference
from tests.served.stand_in import StandIn
from tests.verification.features import features_of


class WiderReference(Reference):
    """With what no case of `selftest` has: an INT4 student, packing with experts, and a teacher that is not live."""

    def __init__(self, config, *more):
        if config.teacher.url:
            path, loss = str(Path(config.student.path).with_name("teacher")), {"top_k": config.served_k}
            changes = {
                "teacher": config.teacher.model_copy(update={"path": path}),
                "loss": config.loss.model_copy(update=loss),
            }
            config = config.model_copy(update=changes)
        super().__init__(config, *more)

    def effective(self, name):
        """Each block of 128 weights keeps the range that it began with. Within that, the gradient passes through."""
        weight = super().effective(name)
        if not self.config.student.quantize or not name.endswith("_proj.weight"):
            return weight
        blocks = self.initial[name].abs().split(128, dim=1)
        ranges = torch.cat([block.amax(1, keepdim=True).expand_as(block) for block in blocks], 1)
        # bf16 weights often lie just between two levels. `7 / ranges` would multiply by a rounded reciprocal.
        scale = torch.tensor(7.0) / ranges.float()
        quantized = (weight.detach().float() * scale).round().clamp(-8, 7) / scale
        return quantized + (weight - weight.detach()) * (weight.abs() <= ranges)

    def sequences(self, rows):
        """Each sample's rows are packed by themselves: the longest first, each where it leaves the least room."""
        sizes, packed = [len(row["input_ids"]) - 1 for row in rows], []

        def room(sequence):
            return self.config.data.seq_length - sum(sizes[index] for index in sequence)

        for index in sorted(range(len(rows)), key=lambda index: -sizes[index]):
            own = [sequence for sequence in packed if rows[sequence[0]]["sample"] == rows[index]["sample"]]
            if fitting := [sequence for sequence in own if room(sequence) >= sizes[index]]:
                min(reversed(fitting), key=room).append(index)
            else:
                packed.append([index])
        return packed

    def divergence(self, ours, theirs):
        """A recording holds the log-probabilities of the top entries, and of the rest, in fp16."""
        if not self.config.teacher.logits:
            return super().divergence(ours, theirs)
        loss, top = self.config.loss, theirs.topk(self.config.record.k).indices
        log_s, log_t = (
            torch.cat([each.gather(1, top), each.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)], 1)
            for each in ((logits / loss.temperature).log_softmax(1) for logits in (ours, theirs))
        )
        return formulas.divergence(LossConfig(name=loss.name), log_s, log_t.half().double()) * loss.temperature**2

    def validate(self, rows):
        metrics = super().validate(rows)
        if any(each.teacher.logits or each.teacher.url for each in self.config.by_teacher.values()):
            metrics = {name: value for name, value in metrics.items() if "val_kl" not in name}  # it is only a bound
        return metrics if self.config.has_teacher else {name: metrics[name] for name in ("val_lm", "val_tokens")}


def train_and_unquantize(plan, ranks):
    """`hf/` gets the weights that the optimizer holds, as quantized ones hide the gradient."""
    train_as_the_command(plan, ranks)
    if plan.config.student.quantize:
        student, export = open_model(plan.config.out_dir), Path(plan.config.out_dir, "hf")
        shutil.rmtree(export)
        write_hf(replace(student, tensors=student.unquantized), export)


def assert_matches_float64(case, tmp_path, caplog, serve=lambda folder: StandIn(folder, most_k=64)):
    features = features_of(case)
    keys = ["trainer.accelerator=cpu"] * (torch.cuda.device_count() < case.ranks)
    if "recorded teacher" in features:
        keys.append(f"teacher.logits={tmp_path / 'logits'}")
        write_inputs(case, tmp_path)
        layout = ("parallel.", "data.micro_batch_size")  # one rank records
        assert record.main([key for key in arguments_for(case, tmp_path, keys) if not key.startswith(layout)]) == 0
    with contextlib.ExitStack() as stack:
        if "served teacher" in features:
            write_inputs(case, tmp_path)
            keys.append(f"teacher.url={stack.enter_context(serve(tmp_path / 'teacher')).url}")
        outcome = check(case, tmp_path, keys, train_and_unquantize, WiderReference)
    assert not outcome.wrong(), outcome.wrong()
    assert [text for text in caplog.messages if "which is slower" in text and "can't be imported" not in text] == []
    validated = "val_lm" if "no teacher" in features else "val_kd_logits"
    assert {"loss at step 1", "grad_norm at step 1", f"{validated} at step 0"} <= set(outcome.metrics)
    assert len(outcome.weights) > 10
