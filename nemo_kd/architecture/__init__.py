"""One description of a model, and each family's names and settings mapped to it."""

from nemo_kd.architecture.description import Architecture, Llama3RopeScaling

__all__ = ["Architecture", "Llama3RopeScaling"]
