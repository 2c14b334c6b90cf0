"""One description of a model, and each family's names and settings mapped to it."""

from nemo_kd.architecture.description import Architecture
from nemo_kd.architecture.rotary import Llama3RopeScaling
from nemo_kd.architecture.tensors import pair_layers, tensor_shapes
