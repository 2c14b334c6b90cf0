"""Published models through Megatron."""

import pytest
import torch
import transformers

from tests.ranks import run_ranks
from tests.training_runs import rows, run_train

pytestmark = [pytest.mark.stack, pytest.mark.hub]
SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "A model that has been distilled from a larger one should predict what that one predicts, at a part of the cost. "
)


def _teachers_logits(store, tokens):
    from megatron.core import parallel_state, tensor_parallel
    from nemo import lightning as nl

    import nemo_kd
    from nemo_kd.checkpoints import open_model
    from nemo_kd.modeling.spec import nemo_config

    torch.distributed.init_process_group(store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    trainer = nl.Trainer(devices=1, strategy=nl.MegatronStrategy(ckpt_async_save=False), logger=False)
    teacher = nemo_kd.teacher_provider(nemo_config(open_model(SMOL).architecture), SMOL, None, trainer).cuda()
    assert not any(weight.requires_grad for weight in teacher.parameters())
    return teacher(tokens.cuda(), None, None).cpu()


def test_smollm2_gives_the_logits_of_transformers():
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(tokens).logits
    torch.testing.assert_close(run_ranks(_teachers_logits, 1, tokens, join=False)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.exhaustive
def test_gpt2_distils_into_distilgpt2(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 2)
    keys = {"teacher.path": "openai-community/gpt2", "student.path": "distilbert/distilgpt2", "trainer.max_steps": 3}
    keys |= {"data.path": tmp_path / "text.txt", "data.val_path": tmp_path / "text.txt", "trainer.precision": "fp32"}
    run = run_train(tmp_path / "run", keys, {"data.seq_length": 64, "data.global_batch_size": 1, "optim.lr": 2e-5})

    before, after = rows(run, "val")
    assert after["val_kd_logits"] < 0.8 * before["val_kd_logits"]
    tokens = transformers.AutoTokenizer.from_pretrained(run / "hf")(
        TEXT.strip() + " " + TEXT.strip() + "<|endoftext|>", return_tensors="pt"
    )
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(run / "hf")(**tokens, labels=tokens.input_ids).loss
    assert after["val_lm"] == pytest.approx(loss.item(), abs=1e-4)
