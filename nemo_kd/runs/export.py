"""The end of a run: the student for `transformers` and for servers, and the report."""

import logging
from pathlib import Path

from nemo_kd import checkpoints
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.quantizers import quantize_config
from nemo_kd.config.export import ExportConfig
from nemo_kd.errors import RunError
from nemo_kd.files.atomic import remove_folder, staged_folder
from nemo_kd.files.hashing import checksums_of, mismatch
from nemo_kd.files.hub import CARD
from nemo_kd.files.text import read_object
from nemo_kd.report import summary_table, write_card, write_report
from nemo_kd.runs.adapter import Adapters
from nemo_kd.runs.best import best_step
from nemo_kd.runs.casting import in_dtype
from nemo_kd.runs.folder import RunFolder, set_aside
from nemo_kd.runs.quantized.packing import PackedStudent, obstacle
from nemo_kd.runs.quantized.with_modelopt import add_quantizers

log = logging.getLogger(__name__)
_WEIGHTS = "*.safetensors"


def export(folder: RunFolder, last_step: int, config: ExportConfig) -> None:
    """Export the chosen checkpoint, as far as that is not done, and show the result."""
    best = _best_checkpoint(folder) if config.step == "best" else None
    step = best or last_step
    if best != folder.state.get("best_step"):
        folder.note(best_step=best, exported_step=None)
    student = checkpoints.open_model(folder.checkpoint(step))
    try:
        _export(folder, student, step, config.dtype)
    except OSError as error:
        raise RunError(f"Step {step} is saved, but exporting it failed: {error}. Run the command again.") from error
    print(summary_table(folder.path))
    where = folder.hf if folder.hf.is_dir() else f"{folder.checkpoint(step)} (no Hugging Face class fits it)"
    packed = f", and packed for servers in {folder.hf_quantized}" * folder.hf_quantized.is_dir()
    adapters = f", and its adapters alone in {folder.adapter}" * folder.adapter.is_dir()
    print(f"\nThe student is in {where}{packed}{adapters}\nThe report is {folder.path / 'report.html'}")


def _best_checkpoint(folder: RunFolder) -> int | None:
    while (kept := best_step(folder, folder.steps())) and folder.set_aside_if_damaged(kept):
        pass
    if (best := best_step(folder)) != kept:
        log.warning("Step %d validated best, but no checkpoint of it is kept. The best that is kept is exported.", best)
    return kept


def _export(folder: RunFolder, student: Model, step: int, dtype: str | None) -> None:
    state, cast = folder.state, in_dtype(student, dtype)
    _set_aside_if_damaged(folder.hf, state.get("exported_weights"))
    _set_aside_if_damaged(folder.hf_quantized, state.get("packed_weights"))
    is_stale = (state.get("exported_step"), state.get("exported_dtype")) != (step, dtype)

    if checkpoints.has_hf_class(student.architecture) and (is_stale or not folder.hf.is_dir()):
        is_stale = True
        with staged_folder(folder.hf) as staged:
            checkpoints.write_hf(cast, staged)
            if checkpoints.is_quantized(student):
                add_quantizers(student, staged)
            _write_card(folder, staged, cast)
            folder.note(exported_step=None, exported_weights={})  # they are about to change
        folder.note(exported_weights=checksums_of(folder.hf, _WEIGHTS))
    elif folder.hf.is_dir() and not (folder.hf / CARD).exists():  # release 0.1.0 wrote none
        _write_card(folder, folder.hf, cast)

    if folder.hf.is_dir() and folder.progress().settings.get("student.lora.rank"):
        _export_adapters(folder, student, dtype, is_stale)

    if is_stale:
        if (pruning := folder.path / "pruning.json").exists() and read_object(pruning) is None:
            log.warning("What pruning kept is left out of the report. Its file is kept as %s", set_aside(pruning))
        write_report(folder.path)
        if folder.hf_quantized.is_dir():  # even if no new one can be written
            remove_folder(folder.hf_quantized)
        folder.note(exported_step=step, exported_dtype=dtype, packed_weights={})
    if checkpoints.is_quantized(student) and not folder.hf_quantized.is_dir():
        _pack(folder, student, cast)


def _export_adapters(folder: RunFolder, student: Model, dtype: str | None, is_stale: bool) -> None:
    """A student that `transformers` couldn't load before training, such as a pruned one, gets a `base/` too."""
    _set_aside_if_damaged(folder.adapter, folder.state.get("adapter_weights"), "adapter_config.json")
    adapters, base = Adapters(student), folder.state.get("adapter_base")
    if not base and (is_stale or not folder.base.is_dir()):
        checkpoints.write_hf(in_dtype(adapters.base(), dtype), folder.base)
    if is_stale or not folder.adapter.is_dir():
        with staged_folder(folder.adapter) as staged:
            adapters.write(staged, folder.progress().settings["student.lora.alpha"], base or str(folder.base))
            folder.note(adapter_weights={})
        folder.note(adapter_weights=checksums_of(folder.adapter, _WEIGHTS))


def _pack(folder: RunFolder, student: Model, cast: Model) -> None:
    if reason := obstacle(quantize_config(student), student.architecture):
        log.warning("No hf_quantized/ is written: %s", reason)
        return
    packed = PackedStudent(student, cast.dtype)
    if packed.unpacked:
        log.warning("In hf_quantized/, the rounded weights of %s can't be packed.", ", ".join(packed.unpacked))
    with staged_folder(folder.hf_quantized) as staged:
        packed.write(staged, folder.hf)
        _write_card(folder, staged, cast, packed)
        folder.note(packed_weights=checksums_of(staged, _WEIGHTS))


def _write_card(folder: RunFolder, into: Path, student: Model, packed: PackedStudent | None = None) -> None:
    dtype, is_quantized = str(student.dtype).removeprefix("torch."), checkpoints.is_quantized(student)
    write_card(folder.path, into, folder.state["origins"], dtype=dtype, is_quantized=is_quantized, packed=packed)


def _set_aside_if_damaged(exported: Path, checksums: dict[str, str] | None, config: str = "config.json") -> None:
    if exported.is_dir():
        damage = mismatch(exported, checksums or {}) if read_object(exported / config) else f"{config} is lost"
        if damage:
            log.warning("The export is not as it was written: %s. It is kept as %s", damage, set_aside(exported))
