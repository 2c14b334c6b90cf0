"""The LightningModule of a run, made from its keys."""

from typing import Any

from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl

from nemo_kd.distillation.model import DistillationGPTModel
from nemo_kd.distillation.teachers import Teacher
from nemo_kd.jobs.train.inputs import TrainingInputs
from nemo_kd.jobs.train.quantizing import quantization_config
from nemo_kd.modeling.loading import Checked
from nemo_kd.modeling.lora import AddAdapters
from nemo_kd.modeling.nemo_config import config_in_layout
from nemo_kd.modeling.quantizing import Quantize
from nemo_kd.modeling.spec import Transform

_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


def make_model(inputs: TrainingInputs, teacher: Teacher) -> DistillationGPTModel:
    config, student, files = inputs.config, inputs.config.student, inputs.student
    settings = (
        student.model_dump(include={"hidden_dropout", "attention_dropout"}) | _RECOMPUTE[config.parallel.recompute]
    )
    settings["gradient_accumulation_fusion"] = True
    if student.router_loss_weight is not None:
        settings["moe_aux_loss_coeff"] = student.router_loss_weight
    transforms: list[Transform] = (
        [AddAdapters(student.lora, config.seed, inputs.start.lora_tokens)] if student.lora.rank else []
    )
    if student.quantize and not inputs.start.step:  # a checkpoint brings its quantizers along
        samples = [inputs.data.train[position] for position in range(student.calibration_sequences)]
        transforms.append(Quantize(quantization_config(student.quantize), samples))
    optimizer = OptimizerConfig(lr=config.optim.lr, clip_grad=config.optim.clip_grad, use_distributed_optimizer=True)
    return DistillationGPTModel(
        config_in_layout(files.architecture, config.parallel, files.dtype, config.data.seq_length, **settings),
        teacher_config=None,
        teacher_ckpt_path=None,
        optim=nl.MegatronOptimizerModule(optimizer),
        objective=inputs.objective,
        student_ckpt_path=files.weights and Checked(files.weights),
        vocab_size=inputs.vocab_size,
        local_layers=config.trainer.local_layers,
        seed=config.seed,
        _teacher=teacher,
        _transforms=transforms,
    )
