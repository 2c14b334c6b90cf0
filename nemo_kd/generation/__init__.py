"""A model that is spread over ranks writes answers, with the layers and the weights that it trains with."""

from nemo_kd.generation.generator import Answer, Generator, Request
from nemo_kd.generation.sampling import GREEDY, Sampling
