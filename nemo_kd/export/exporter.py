"""The end of a run: the student for `transformers` and for servers, and the report."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nemo_kd import checkpoints
from nemo_kd.backends import backend_of, open_any
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.formats.hf import write_for_generating
from nemo_kd.checkpoints.quantizers import quantize_config
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.training import TORCH_NAMES
from nemo_kd.errors import RunError, UserError
from nemo_kd.export.adapter import TrainedAdapters, base_name
from nemo_kd.export.casting import in_dtype
from nemo_kd.export.compressed import PackedStudent, obstacle
from nemo_kd.export.folder import ExportFolder
from nemo_kd.export.scheme import rounds_inputs
from nemo_kd.files.atomic import is_disk_full
from nemo_kd.files.privacy import allowed_mode
from nemo_kd.files.text import read_object
from nemo_kd.report import summary_table, verdict_text, write_card, write_report
from nemo_kd.runs import migrate
from nemo_kd.runs.folder import RunFolder, set_aside
from nemo_kd.runs.metrics import best_step

log = logging.getLogger(__name__)


def export(folder: RunFolder, last_step: int, config: RunConfig, mode: int) -> None:
    """Export the chosen checkpoint, as far as that is not done, and show the result. `mode` is the report's."""
    best = _best_checkpoint(folder) if config.export.step == "best" else None
    step, dtype = best or last_step, TORCH_NAMES.get(config.export.dtype or "", folder.progress().source_dtype)
    state, student = folder.state, open_any(folder.checkpoint(step), cache_dir=config.cache)
    base = _base(folder)
    wanted = {"exported_step": step, "exported_dtype": dtype, "best_step": best, "exported_base": base}
    is_stale = any(state.get(key) != value for key, value in wanted.items())
    if state.get("export_is_outdated"):
        is_stale, student = True, migrate.student_to_export(student, folder.path, config.cache)
    try:
        if is_stale:
            folder.note(best_step=best, exported_step=None)
        for target, fill in _exports(folder, student, dtype, base):
            if not target.is_whole() or is_stale:
                with target.replacing() as staged:
                    fill(staged)
        if is_stale:
            _report(folder, mode)
            folder.note(**wanted, export_is_outdated=False)
    except (OSError, UserError) as error:
        if isinstance(error, UserError) and not is_disk_full(error):
            raise
        cause = "the disk is full" if is_disk_full(error) else error
        raise RunError(f"Step {step} is saved, but exporting it failed: {cause}. Run the command again.") from error
    print(summary_table(folder.path), verdict_text(folder.path), sep="\n\n")
    where = folder.hf if folder.hf.is_dir() else f"{folder.checkpoint(step)} (no Hugging Face class fits it)"
    packed = f", and packed for servers in {folder.hf_quantized}" * folder.hf_quantized.is_dir()
    adapters = f", and its adapters alone in {folder.adapter}" * ("adapter" in folder.state["written"])
    print(f"\nThe student is in {where}{packed}{adapters}\nThe report is {folder.path / 'report.html'}")


def _best_checkpoint(folder: RunFolder) -> int | None:
    while (kept := best_step(folder, folder.steps())) and folder.set_aside_if_damaged(kept):
        pass
    if (best := best_step(folder)) != kept:
        log.warning("Step %d validated best, but no checkpoint of it is kept. The best that is kept is exported.", best)
    return kept


def _base(folder: RunFolder) -> dict[str, Any] | None:
    """What a LoRA student's adapter names. A path changes when the run is moved."""
    if not folder.progress().settings.get("student.lora.rank"):
        return None
    return folder.state.get("adapter_base") or {"name": base_name(folder), "revision": None}


def _exports(
    folder: RunFolder, student: Model, dtype: str | None, base: dict[str, Any] | None
) -> list[tuple[ExportFolder, Callable[[Path], None]]]:
    """Each with what fills it."""
    cast, is_quantized = in_dtype(student, dtype), checkpoints.is_quantized(student)
    write_hf = backend_of(student.architecture).write_hf

    def card(into: Path, **kind: Any) -> None:
        stored = str(cast.dtype).removeprefix("torch.")
        kind |= {"is_quantized": is_quantized, "token_rows": len(folder.progress().lora_tokens)}
        write_card(folder.path, into, folder.state["origins"], dtype=stored, **kind)

    def plain(into: Path) -> None:
        write_hf(cast, into)
        card(into, rounds_inputs=is_quantized and rounds_inputs(quantize_config(student), student.architecture))

    def packed(into: Path) -> None:
        if reason := obstacle(quantize_config(student), student.architecture):
            log.warning("No hf_quantized/ is written: %s", reason)
            return
        packer = PackedStudent(student, cast.dtype)
        if packer.unpacked:
            log.warning("In hf_quantized/, the rounded weights of %s can't be packed.", ", ".join(packer.unpacked))
        packer.write(into)
        card(into, packed=packer)

    def adapter(adapters: TrainedAdapters, base: dict[str, Any], into: Path) -> None:
        adapters.write(into, folder.progress().settings["student.lora.alpha"], **base)
        write_for_generating(student, into)
        card(into, adapter=base)

    exports: list[tuple[ExportFolder, Callable[[Path], None]]] = []
    if checkpoints.has_hf_class(student.architecture):
        exports.append((ExportFolder(folder, folder.hf), plain))
    if exports and base:
        adapters = TrainedAdapters(student)
        if not base["revision"]:
            exports.append((ExportFolder(folder, folder.base), partial(write_hf, in_dtype(adapters.base(), dtype))))
        exports.append((ExportFolder(folder, folder.adapter, "adapter_config.json"), partial(adapter, adapters, base)))
    if is_quantized:
        exports.append((ExportFolder(folder, folder.hf_quantized), packed))
    return exports


def _report(folder: RunFolder, mode: int) -> None:
    if (pruning := folder.path / "pruning.json").exists() and read_object(pruning) is None:
        log.warning("What pruning kept is left out of the report. Its file is kept as %s", set_aside(pruning))
    folder.claim("report.html")
    # Earlier jobs may have written samples of other data.
    write_report(folder.path, mode & allowed_mode(folder.answers, folder.path))
