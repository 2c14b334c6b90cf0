"""One reader and one writer for each checkpoint format."""

from nemo_kd.checkpoints.model import Model

__all__ = ["Model"]
