"""One rank of `train`."""

from pathlib import Path

from nemo_kd.planning.spec import RunSpec
from nemo_kd.portable.writer import start_writer_queue
from nemo_kd.processes.children import Rank
from nemo_kd.training.data_module import PreparedDataModule
from nemo_kd.training.loop import Loop
from nemo_kd.training.setup import make_model, make_teacher, make_trainer


def fit(rank: Rank, spec: RunSpec, context: Path, deadline: float | None) -> int:
    """Train until the last step or a request to stop. Returns the step that was saved last.

    `context` is copied into each checkpoint. The last checkpoint must be whole by the time `deadline`.
    """
    start_writer_queue()
    loop, teacher = Loop(rank, spec, context, deadline), make_teacher(spec)
    # A folder as text: NeMo would patch the class of a Path.
    trainer = make_trainer(rank, spec, max_steps=spec.start.max_steps, default_root_dir=str(spec.folder.path))
    trainer.callbacks.append(loop)  # NeMo would deep-copy it as an argument, open files and all
    checkpoint = spec.folder.checkpoint(spec.start.step) if spec.start.step else None
    trainer.fit(make_model(spec, teacher), PreparedDataModule(spec, teacher), ckpt_path=checkpoint)
    return loop.progress.step
