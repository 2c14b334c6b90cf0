"""The export of a quantized student."""

import re
import tempfile
from pathlib import Path

from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.formats.hf import for_hf_modules
from nemo_kd.checkpoints.quantizers import modelopt_state, quantizer_tensors


def add_quantizers(student: Model, folder: Path) -> None:
    """Give an exported student the quantizers of its checkpoint, as ModelOpt saves a Hugging Face model's."""
    import modelopt.torch.opt as mto
    import modelopt.torch.quantization as mtq
    import torch
    import transformers

    assert student.path is not None
    modes = dict((modelopt_state(student.path / "weights") or {})["modelopt_state_dict"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    mto.apply_mode(model, [("quantize", modes["quantize"]["config"])])
    mtq.model_calib.max_calibrate(model)  # gives each weight's ranges their shape
    for key, values in quantizer_tensors(student.path / "weights").items():
        module, quantizer, buffer = re.split(r"\.(\w+_quantizer(?:\.\d+)?)\._", key)
        by_row = quantizer.startswith("weight") and values.numel() > 1
        for name, part in for_hf_modules(student, module, values, by_row=by_row).items():
            target = model.get_submodule(f"{name}.{quantizer}")
            shaped = getattr(target, buffer)
            setattr(target, buffer, part.squeeze().clone() if shaped is None else part.reshape(shaped.shape).clone())
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # the model's weights are mapped from the old files
        model.save_pretrained(scratch)
        for file in list(folder.glob("model*.safetensors*")):
            file.unlink()
        for file in Path(scratch).glob("model*.safetensors*"):
            file.rename(folder / file.name)
    torch.save(mto.modelopt_state(model), folder / "modelopt_state.pth")
