"""The quantizers in `hf/`, for ModelOpt to restore."""

import re
import tempfile
from pathlib import Path

from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.formats.hf import for_hf_modules
from nemo_kd.checkpoints.quantizers import quantize_config, quantizer_tensors, ranges_by_row, weights_of
from nemo_kd.runs.quantized.scheme import block_height, block_sizes


def add_quantizers(student: Model, folder: Path) -> None:
    """Give an exported student the quantizers of its checkpoint, as ModelOpt saves a Hugging Face model's."""
    import modelopt.torch.opt as mto
    import modelopt.torch.quantization as mtq
    import torch
    import transformers

    config = quantize_config(student)
    if height := (sizes := block_sizes(config)).get(-2):
        sizes[-2] = block_height(student.architecture, height)
    # ModelOpt can't rewrite Nemotron's other classes of attention.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto", attn_implementation="eager")
    mto.apply_mode(model, [("quantize", config)])
    mtq.model_calib.max_calibrate(model)  # gives each weight's ranges their shape
    for key, values in quantizer_tensors(weights_of(student)).items():
        module, quantizer, buffer = re.split(r"\.(\w+_quantizer(?:\.\d+)?)\._", key)
        by_row = quantizer.startswith("weight") and values.numel() > 1
        if in_blocks := height and quantizer.startswith("weight"):
            values, by_row = ranges_by_row(values, height, student.shapes[f"{module}.weight"][0]), True
        for name, part in for_hf_modules(student, module, values, by_row=by_row).items():
            part = part[:: sizes[-2]] if in_blocks else part
            target = model.get_submodule(f"{name}.{quantizer}")
            shaped = getattr(target, buffer)
            setattr(target, buffer, part.squeeze().clone() if shaped is None else part.reshape(shaped.shape).clone())
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # the model's weights are mapped from the old files
        model.generation_config = transformers.GenerationConfig()  # saving refuses one that loading only warns of
        model.save_pretrained(scratch)
        for file in list(folder.glob("model*.safetensors*")):
            file.unlink()
        for file in Path(scratch).glob("model*.safetensors*"):
            file.rename(folder / file.name).chmod(folder.stat().st_mode & 0o666)  # safetensors writes private files
    torch.save(mto.modelopt_state(model), folder / "modelopt_state.pth")
