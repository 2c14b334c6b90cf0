"""The LightningModule and `distill` in a user's own trainer, beside stock NeMo's."""

import pytest
import torch

from nemo_kd.checkpoints import open_model, write_hf, write_nemo
from tests.checkpoints.helpers import TOKENS, hf_logits
from tests.ranks import run_ranks
from tests.tiny import tiny_hf
from tests.training_runs import also_on_gpus

pytestmark = [pytest.mark.stack, pytest.mark.gpu]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, role in enumerate(("student", "teacher")):
        write_nemo(open_model(tiny_hf(folder / f"{role}_hf", seed=seed, num_hidden_layers=2 + seed)), folder / role)
    return folder


def _fit(store, models, yaml, stock=False, mask=None, poison=False, strictness=None):
    """One step on one micro-batch. Returns the loss, the gradient's norm, and the gradients."""
    import lightning.pytorch as pl
    from megatron.core import tensor_parallel
    from megatron.core.optimizer import OptimizerConfig
    from nemo import lightning as nl
    from nemo.collections.llm.modelopt import DistillationGPTModel as Stock

    import nemo_kd
    from nemo_kd.modeling.layers import NORM_KEYS
    from nemo_kd.modeling.spec import nemo_config

    mask = torch.ones(2, 15) if mask is None else mask
    samples = [
        {"tokens": row[:-1], "labels": row[1:], "loss_mask": counted, "position_ids": torch.arange(15)}
        | {"attention_mask": torch.ones(1, 15, 15, dtype=torch.bool).triu(1)}
        for row, counted in zip(TOKENS, mask, strict=True)
    ]
    seen = {}

    class Data(pl.LightningDataModule):
        data_sampler = nl.MegatronDataSampler(15, micro_batch_size=2, global_batch_size=2)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(samples * 4)

        val_dataloader = train_dataloader

    class Strategy(nl.MegatronStrategy):
        def setup_distributed(self):
            super().setup_distributed()
            tensor_parallel.model_parallel_cuda_manual_seed(1)

    class Watch(pl.Callback):
        def on_train_start(self, trainer, model):
            weights = open_model(models / "student").tensors
            for name, weight in model.core_module.named_parameters():
                if weight.requires_grad:
                    for unfused, fused in NORM_KEYS.items():
                        name = name.replace(fused, unfused)
                    weight.data.copy_(weights[name])
            for each in (model.core_module, model.core_module.teacher_model) if poison else ():
                counted = mask.T[..., None].cuda() > 0
                each.decoder.final_layernorm.register_forward_hook(lambda *a, c=counted: a[2].where(c, torch.nan))

        def on_train_batch_end(self, trainer, model, *_):
            seen.update({name: float(trainer.callback_metrics[name]) for name in ("reduced_train_loss", "grad_norm")})
            assert stock or float(trainer.callback_metrics["loss"]) == pytest.approx(seen["reduced_train_loss"])
            weights = model.core_module.named_parameters()
            seen["gradients"] = {name: weight.main_grad.cpu() for name, weight in weights if weight.requires_grad}
            seen["optimized"] = sum(w.numel() for group in trainer.optimizers[0].param_groups for w in group["params"])

    configs = [nemo_config(open_model(models / f"{role}_hf").architecture) for role in ("student", "teacher")]
    optim = nl.MegatronOptimizerModule(OptimizerConfig(lr=0.0, clip_grad=1e9))
    model = (Stock if stock else nemo_kd.DistillationGPTModel)(*configs, str(models / "teacher"), yaml, optim)
    trainer = nl.Trainer(
        accelerator="auto",
        devices=1,
        max_steps=1,
        limit_val_batches=0,
        strategy=Strategy(pipeline_dtype=torch.float32, ckpt_async_save=False, ckpt_load_strictness=strictness),
        enable_checkpointing=False,
        logger=False,
        use_distributed_sampler=False,
    )
    trainer.callbacks.append(Watch())
    trainer.strategy.store = store
    trainer.fit(model, Data())
    return seen


def fit(*args):
    return run_ranks(_fit, 1, *args, join=False)[0]


@pytest.mark.parametrize("pairs", ["[]", "[[decoder.layers.0, decoder.layers.1]]"])
@also_on_gpus(1, pytest.mark.exhaustive)
def test_step_1_equals_stock_nemos(models, tmp_path, pairs):
    file = tmp_path / "kd.yaml"
    file.write_text(
        f"logit_layers: [output_layer, output_layer]\nintermediate_layer_pairs: {pairs}\nskip_lm_loss: true"
    )
    ours, stock = (fit(models, str(file), is_stock) for is_stock in (False, True))
    torch.testing.assert_close(ours, stock, atol=1e-5, rtol=1e-4)
    assert ours["optimized"] == sum(tensor.numel() for tensor in open_model(models / "student").tensors.values())


def test_values_that_are_not_finite_where_nothing_counts(models, tmp_path):
    file = tmp_path / "kd.yaml"
    file.write_text(
        "kd_loss_alpha: 0.5\nintermediate_layer_pairs: [[decoder.final_layernorm, decoder.final_layernorm]]"
    )
    mask = (TOKENS[:, 1:] % 3 > 0).float()
    torch.testing.assert_close(*(fit(models, str(file), False, mask, poison) for poison in (True, False)))


def test_a_whole_step_with_no_counted_token(models, tmp_path):
    (tmp_path / "kd.yaml").write_text("skip_lm_loss: false\nintermediate_layer_pairs: [[embedding, embedding]]")
    seen = fit(models, str(tmp_path / "kd.yaml"), False, torch.zeros(2, 15))
    assert seen["reduced_train_loss"] == seen["grad_norm"] == 0


def test_the_teacher_loads_strictly_whatever_the_strategy_allows(models, tmp_path):
    for name in ("student", "student_hf", "teacher_hf"):
        (tmp_path / name).symlink_to(models / name)
    write_nemo(open_model(tiny_hf(tmp_path / "biased", "qwen2", num_hidden_layers=3)), tmp_path / "teacher")
    with pytest.raises(ValueError, match=r"holds the tensor .*linear_qkv\.bias"):
        fit(tmp_path, None, False, None, False, "log_all")


def _recipe(store, models, folder, steps):
    import fiddle
    import nemo_run as run
    from nemo.collections import llm

    from nemo_kd.recipes import distillation_recipe

    paths = (str(models / "student"), str(models / "teacher_hf"))
    recipe = distillation_recipe(*paths, dir=str(folder), num_gpus_per_node=2)
    recipe.trainer.strategy.tensor_model_parallel_size = 2
    recipe.trainer.max_steps, recipe.trainer.val_check_interval, recipe.trainer.limit_val_batches = steps, 2, 1
    recipe.trainer.plugins.precision, recipe.trainer.plugins.params_dtype = "32", torch.float32
    recipe.trainer.plugins.pipeline_dtype, recipe.optim.config.bf16 = torch.float32, False
    recipe.optim.config.lr, recipe.optim.lr_scheduler.warmup_steps = 0.01, 0
    recipe.log.ckpt.train_time_interval, recipe.log.ckpt.save_optim_on_train_end = None, True
    recipe.data = run.Config(llm.MockDataModule, seq_length=16, global_batch_size=4, micro_batch_size=2, num_workers=0)
    recipe.data.tokenizer = run.Config(_tokenizer, models / "student_hf")
    built = fiddle.build(recipe)
    built.keywords["trainer"].strategy.store = store
    return built()


def _tokenizer(folder):
    from nemo.collections.common.tokenizers import AutoTokenizer

    return AutoTokenizer(str(folder), use_fast=True)


@also_on_gpus(2)
def test_nemos_recipe_trains_saves_and_resumes(models, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")  # tells Lightning that its ranks exist already
    logits = [hf_logits(models / "student_hf")]
    for steps in (2, 4):
        folder = run_ranks(_recipe, 2, models, tmp_path, steps, join=False)[0]
        (last,) = folder.glob(f"default/checkpoints/*step={steps - 1}-*-last")
        write_hf(open_model(last), tmp_path / f"hf{steps}")
        logits.append(hf_logits(tmp_path / f"hf{steps}"))
    teacher = hf_logits(models / "teacher_hf").softmax(-1)
    first, second, third = (-(teacher * each.log_softmax(-1)).sum() for each in logits)
    assert first > second > third


def _on_one_device(store, models, folder):
    import fiddle
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    from nemo_kd.recipes import distillation_recipe

    builder = IndexedDatasetBuilder(str(folder / "corpus.bin"))
    for document in torch.randint(50, (400, 40)):
        builder.add_document(document, [40])
    builder.finalize(str(folder / "corpus.idx"))

    def built(devices):
        recipe = distillation_recipe(str(models / "student"), str(models / "teacher"), dir=str(folder), **devices)
        recipe.data.paths, recipe.data.seq_length, recipe.data.global_batch_size = [str(folder / "corpus")], 16, 2
        recipe.data.num_workers, recipe.trainer.devices = 0, 1
        recipe.trainer.max_steps, recipe.trainer.val_check_interval, recipe.trainer.limit_val_batches = 2, 2, 1
        call = fiddle.build(recipe)
        call.keywords["trainer"].strategy.store = store
        assert call.keywords["data"].tokenizer.vocab_size == 50
        return call

    with pytest.raises(ValueError, match=r"has 1 device\(s\), and its strategy needs a multiple of 8"):
        built({})()
    return built({"num_gpus_per_node": 1})()


def test_nemos_recipe_runs_on_one_device_with_the_models_tokenizer(models, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (folder,) = run_ranks(_on_one_device, 1, models, tmp_path, join=False)
    (last,) = folder.glob("default/checkpoints/*step=1-*-last")
    assert open_model(last).architecture == open_model(models / "student").architecture


def _with_transform(store, models):
    from nemo.collections import llm

    import nemo_kd

    refused = {
        "only llm.peft.LoRA": llm.peft.DoRA(),
        "dropout is not supported": llm.peft.LoRA(dropout=0.1),
        "linear_qkv": llm.peft.LoRA(target_modules=["*.layers.0.*"]),
    }
    for message, transform in refused.items():
        with pytest.raises(ValueError, match=message):
            nemo_kd.distill(models / "student", models / "teacher", None, None, model_transform=transform)


def test_a_transform_that_would_not_have_its_effect_is_refused(models):
    run_ranks(_with_transform, 1, models, join=False)


def test_an_id_beyond_the_embedding_is_refused(models, tmp_path):
    for name in ("student", "student_hf"):
        (tmp_path / name).symlink_to(models / name)
    write_nemo(open_model(tiny_hf(tmp_path / "teacher_hf", tokens=20)), tmp_path / "teacher")
    with pytest.raises(ValueError, match="only 20 embedding rows"):
        fit(tmp_path, None)
