"""A model that is spread over ranks writes answers, with the layers and the weights that it trains with."""

from nemo_kd.generation.answers import Answer, Request, Writer
from nemo_kd.generation.foreign import ForeignGenerator
from nemo_kd.generation.generator import Generator
from nemo_kd.generation.sampling import GREEDY, Sampling
