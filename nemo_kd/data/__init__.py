"""From the user's files to training samples, and to the prompts that `generate` answers.

Every row takes the same way, through these folders in turn:

    sources/   finds the files, and reads their rows
    rows/      turns a row of any shape into a `Record`: a document, a conversation or ids
    chat/      renders a conversation with the chat template, and finds its answers there
    corpus/    tokenizes the records once, into the cache, with a notice of whatever was passed over
    batching/  holds some rows out, cuts and packs the rest into samples, and orders those
    teacher/   makes the teacher's own sequence, for context distillation and across tokenizers

`prepare` leads that way for training, and `prompts` for `generate`, whose answers `answered` turns into rows again.
`scored` asks the held-out prompts in the same way.
`tokenizer` opens and chooses tokenizers, `notices` words what rows lose, `recording` stores a teacher's logits, and
`readings` lets a run that has begun keep its tokens.
"""

from nemo_kd.data.batching.samples import Prompt, Sample, blank_sample
from nemo_kd.data.prepare import prepare_data
from nemo_kd.data.prepared import PreparedData
from nemo_kd.data.sources.finding import source_problems
from nemo_kd.data.tokenizer import check_same_vocabulary, count_tokens, load_tokenizer
