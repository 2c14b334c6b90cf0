"""One rank of `train`."""

from nemo_kd import portable
from nemo_kd.portable.speed import fastest_products
from nemo_kd.portable.writer import start_writer_queue
from nemo_kd.runs.children import Rank
from nemo_kd.runs.work import Work
from nemo_kd.training.data_module import PreparedDataModule
from nemo_kd.training.loop import Loop
from nemo_kd.training.setup import make_model, make_trainer


@fastest_products()
def fit(rank: Rank, work: Work) -> int:
    """Train until the last step or a request to stop. Returns the step that was saved last."""
    start_writer_queue()
    portable.install()
    loop = Loop(rank, work)
    # A folder as text: NeMo would patch the class of a Path.
    trainer = make_trainer(
        rank, work, trains=True, max_steps=work.start.max_steps, default_root_dir=str(work.folder.path)
    )
    trainer.callbacks.append(loop)  # NeMo would deep-copy it as an argument, open files and all
    checkpoint = work.folder.checkpoint(work.start.step) if work.start.step else None
    trainer.fit(make_model(work), PreparedDataModule(work, work.start), ckpt_path=checkpoint)
    return loop.progress.step
