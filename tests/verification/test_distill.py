"""Cases of the matrix that go through `distill()`, with a trainer, a data module and an optimizer of the user's own."""

import json
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

from nemo_kd.checkpoints import open_model, write_hf
from nemo_kd.export.adapter import TrainedAdapters
from nemo_kd.verification.cases import ENDS, EXPERTS, LORA, PACK, PP, TP, VPP, Case
from nemo_kd.verification.check import check
from tests.ranks import run_ranks
from tests.training_runs import also_on_gpus

pytestmark = [pytest.mark.stack, pytest.mark.gpu]
# What `ENDS` means, as NeMo's users write it.
DISTILL_FILE = """
kd_loss_alpha: 0.7
intermediate_layer_pairs: [[decoder.layers.0, decoder.layers.3], [decoder.final_layernorm, decoder.layers.1]]
"""
CASES = [
    Case("PP=2", 2, f"{ENDS} {PP}"),
    Case("PP=2 x VPP=2", 2, f"{ENDS} {VPP}"),
    Case("packed", 1, f"{ENDS} {PACK}", student={"model_type": "nemotron"}),
    Case("experts in the teacher, EP=2", 2, f"{ENDS} parallel.ep=2", student=EXPERTS, teacher=EXPERTS),
    Case("experts into a dense student, TP=2, padded", 2, f"{ENDS} {TP}", student={"vocab_size": 51}, teacher=EXPERTS),
    Case("NeMo's LoRA, TP=2", 2, f"{ENDS} {LORA} {TP} optim.lr=4e6"),
]


def samples(file, length, pack):
    """Written without the package's data code. A packed sequence holds two rows."""
    rows, step = [json.loads(line) for line in file.read_text().splitlines()], 2 if pack else 1
    result = []
    for group in (rows[first : first + step] for first in range(0, len(rows), step)):
        labels = [label for row in group for label in row["labels"][1:]]
        columns = {
            "tokens": [token for row in group for token in row["input_ids"][:-1]],
            "position_ids": [position for row in group for position in range(len(row["input_ids"]) - 1)],
            "labels": [max(label, 0) for label in labels],
            "loss_mask": [int(label != -100) for label in labels],
        }
        padding = {name: [0] * (length - len(labels)) for name in columns} | {
            "position_ids": range(1, length - len(labels) + 1)
        }
        result.append({name: torch.tensor([*values, *padding[name]]) for name, values in columns.items()})
    return result


def _distil(store, config, folder):
    import lightning.pytorch as pl
    from megatron.core import parallel_state
    from megatron.core.optimizer import OptimizerConfig
    from nemo import lightning as nl
    from nemo.collections import llm

    import nemo_kd

    pack, parallel, logged = config.data.pack, config.parallel, []
    length, batch_size = (32, 4) if pack else (16, 8)
    train, val = (samples(folder / f"{name}.jsonl", length, pack) for name in ("train", "val"))
    val += [val[0] | {"loss_mask": 0 * val[0]["loss_mask"]}] * (batch_size - len(val))

    class Data(pl.LightningDataModule):
        data_sampler = nl.MegatronDataSampler(length, micro_batch_size=2, global_batch_size=batch_size)
        seq_length, global_batch_size, micro_batch_size, reset_position_ids = length, batch_size, 2, pack

        def train_dataloader(self):
            return DataLoader(train * 2)

        val_dataloader = train_dataloader

    class Watch(pl.Callback):
        def on_train_start(self, trainer, model):
            """Lightning's sanity check has only read the first micro-batch."""
            assert model.tracker.sums.any() != parallel.interleaved  # where the stages need one each
            rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
            with torch.no_grad():
                trainer.strategy.megatron_parallel.eval().validation_step(iter(DataLoader(val[rank::ranks], 2)))
            trainer.strategy.megatron_parallel.train()
            logged.append({"split": "val"} | model.tracker.metrics(model.tracker.sums, validation=True))

        def on_train_batch_end(self, trainer, model, *_):
            assert model.core_module.config.overlap_p2p_comm == parallel.interleaved
            terms = model.tracker.metrics(model.tracker.sums, validation=False)
            logged.append({"split": "train", "grad_norm": float(trainer.callback_metrics["grad_norm"])} | terms)

    strategy = nl.MegatronStrategy(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp,
        expert_model_parallel_size=parallel.ep,
        pipeline_dtype=torch.float32,
        ckpt_async_save=False,
    )
    options = {"max_steps": 1, "num_sanity_val_steps": 1, "limit_val_batches": 1, "use_distributed_sampler": False}
    trainer = nl.Trainer(accelerator="auto", devices=parallel.fewest_ranks, strategy=strategy, **options)
    trainer.callbacks.append(Watch())
    trainer.strategy.store = store
    step = OptimizerConfig(
        lr=config.optim.lr, adam_eps=config.optim.eps, weight_decay=0, clip_grad=0, use_distributed_optimizer=True
    )
    log = nl.NeMoLogger(
        log_dir=str(folder), ckpt=nl.ModelCheckpoint(every_n_train_steps=1, monitor="reduced_train_loss")
    )
    paths = (config.student.path, config.teacher.path)
    optim = nl.MegatronOptimizerModule(step)
    lora = config.student.lora
    more = {"log": log, "optim": optim, "model_transform": lora.rank and llm.peft.LoRA(dim=lora.rank, alpha=lora.alpha)}
    return nemo_kd.distill(*paths, Data(), trainer, folder / "kd.yaml", **more), logged


def through_distill(plan, ranks):
    folder = plan.folder.path.parent
    (folder / "kd.yaml").write_text(DISTILL_FILE)
    experiment, logged = run_ranks(_distil, ranks.placement.world_size, plan.config, folder, join=False)[0]
    (last,) = experiment.glob("**/checkpoints/*-last")
    write_hf(open_model(shutil.copytree(last, plan.folder.checkpoint(1))), plan.folder.hf)
    if plan.config.student.lora.rank:
        plan.folder.adapter.mkdir()
        TrainedAdapters(open_model(last)).write(plan.folder.adapter, plan.config.student.lora.alpha, "", None)
    plan.folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in logged))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@also_on_gpus(2, pytest.mark.exhaustive)
def test_distill_matches_float64(case, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")  # tells Lightning that its ranks exist already
    outcome = check(case, tmp_path, ["seed=0"], through_distill)
    assert outcome.wrong() == {}
    assert len(outcome.weights) > 10


def test_a_metric_that_the_run_left_out_is_wrong(tmp_path):
    from nemo_kd.jobs.train import supervise

    def forgetful(plan, ranks):
        supervise(plan, ranks)
        plan.folder.metrics.write_text(plan.folder.metrics.read_text().replace('"kd_hidden"', '"other"'))

    assert list(check(Case("", 1, ENDS), tmp_path, train=forgetful).wrong()) == ["kd_hidden at step 1"]
