"""From the user's files to training samples.

`sources` finds the files, `readers` yields their rows and `rows` says what a row means. `chat` renders
conversations, and `encoding` tokenizes once into a `corpus`, with `notices` of whatever was passed over. `documents`
and `examples` cut a corpus into samples, and `order` deals those out.
"""

from nemo_kd.data.batching.samples import Prompt, Sample, blank_sample
from nemo_kd.data.prepare import prepare_data
from nemo_kd.data.prepared import PreparedData
from nemo_kd.data.sources.finding import source_problems
from nemo_kd.data.tokenizer import check_same_vocabulary, count_tokens, load_tokenizer
