"""Reading the simulated GPU's ledger for one training step."""

import collections
import pickle

import lightning.pytorch as pl

from tests.simulation.card import gpu


class NoteStep(pl.Callback):
    """From the start of the second step to that of the third. The first makes what later ones reuse."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            (self.folder / f"ledger_{trainer.global_rank}").write_bytes(pickle.dumps(gpu.ledger))
        gpu.ledger.clear()
