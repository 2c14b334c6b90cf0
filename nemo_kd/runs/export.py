"""The end of a run: the student for `transformers`, and the report."""

import logging

from nemo_kd import checkpoints
from nemo_kd.errors import RunError
from nemo_kd.files.atomic import staged_folder
from nemo_kd.files.hashing import checksums_of, mismatch
from nemo_kd.files.text import read_object
from nemo_kd.report import summary_table, write_report
from nemo_kd.runs.casting import in_dtype
from nemo_kd.runs.folder import RunFolder, set_aside
from nemo_kd.runs.quantized_export import add_quantizers

log = logging.getLogger(__name__)


def export(folder: RunFolder, step: int, dtype: str | None) -> None:
    """Export that step's checkpoint, unless that is done, and show the result."""
    student, state = in_dtype(checkpoints.open_model(folder.checkpoint(step)), dtype), folder.state
    exportable = checkpoints.has_hf_class(student.architecture)
    if folder.hf.is_dir() and (damage := mismatch(folder.hf, state.get("exported_weights", {}))):
        log.warning("The export is not as it was written: %s. It is kept as %s", damage, set_aside(folder.hf))
    if (state.get("exported_step"), state.get("exported_dtype")) != (step, dtype) or (
        exportable and not folder.hf.is_dir()
    ):
        try:
            if exportable:
                with staged_folder(folder.hf) as staged:
                    checkpoints.write_hf(student, staged)
                    if checkpoints.is_quantized(student):
                        add_quantizers(student, staged)
                    folder.note(exported_weights={})  # they are about to change
            if (pruning := folder.path / "pruning.json").exists() and read_object(pruning) is None:
                log.warning("What pruning kept is left out of the report. Its file is kept as %s", set_aside(pruning))
            write_report(folder.path)
            folder.note(
                exported_step=step, exported_dtype=dtype, exported_weights=checksums_of(folder.hf, "*.safetensors")
            )
        except OSError as error:
            raise RunError(f"Step {step} is saved, but exporting it failed: {error}. Run the command again.") from error
    print(summary_table(folder.path))
    where = folder.hf if exportable else f"{folder.checkpoint(step)} (no Hugging Face class fits it)"
    print(f"\nThe student is in {where}\nThe report is {folder.path / 'report.html'}")
