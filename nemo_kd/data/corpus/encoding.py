"""From a record to ids and labels, with one tokenizer and its template."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from nemo_kd.config.data import DataConfig
from nemo_kd.data.batching.samples import IGNORE_INDEX
from nemo_kd.data.chat import ChatFormat, PlainFormat
from nemo_kd.data.chat.parsing import split_thinking
from nemo_kd.data.chat.template import TextSpan, any_of
from nemo_kd.data.corpus.storage import PREFIX, PROMPT_ALONE, Corpus, CorpusWriter, key_of_ids
from nemo_kd.data.notices import Notice, names_of
from nemo_kd.data.rows.content import BadRow, Continuation, Conversation, Document, Record, Tokenized, naming_the_row
from nemo_kd.data.sources.decoding import is_unicode
from nemo_kd.errors import UserError
from nemo_kd.files.hashing import digest
from nemo_kd.files.privacy import EVERYONE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_OPENING = 24  # characters of a turn; the ids may have lost its end
SEGMENT = 8192
"""A long document is tokenized in segments of one to two times this many characters."""
# Tokenizers don't merge across these places, so the segments give the ids of the whole. The second is for Chinese,
# Japanese and other text without spaces.
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=[^\W\d_])")
_BEFORE_PUNCTUATION = re.compile(r"(?<=[^\W_])(?=[,.;\n\u3001\u3002\uff0c])")


class Segment(NamedTuple):
    """What the tokenizer takes at once: an example, or a part of a document."""

    place: str
    text: str = ""
    answers: list[TextSpan] | None = None
    stops: tuple[tuple[int, str], ...] = ()
    first: bool = True
    last: bool = True
    tokenized: tuple[np.ndarray, np.ndarray] | None = None
    alone: bool = False
    """It is a prompt that awaits its answer."""
    key: int = 0
    """Of its row, which is known once the row has been read to its last segment."""
    teacher: int | None = None

    def write(self, writer: CorpusWriter, ids: np.ndarray, labels: Any) -> None:
        if self.alone and PREFIX not in labels[:1]:
            labels[:1] = PROMPT_ALONE
        writer.add(self.place, ids, labels, key=key_of_ids(ids) if self.tokenized else self.key, ends_row=self.last)
        if self.last and self.teacher is not None:
            writer.name_teacher(self.teacher)


def marks_of(tokenizer: "PreTrainedTokenizerFast") -> list[str]:
    """The added tokens that give an answer its structure. Any run reads `<think>`."""
    template, added = str(tokenizer.chat_template), tokenizer.added_tokens_decoder.values()
    found = {token.content for token in added if token.special or (token.content.strip() and token.content in template)}
    return sorted(found - {"<think>", "</think>", tokenizer.unk_token})


def _unspaced(text: str) -> bytes:
    return text.encode(errors="surrogatepass").translate(None, b" \t\r\n")


def key_of_turns(conversation: Conversation) -> int:
    """Rows that differ only in their white space, their reasoning or their flags are copies of each other."""
    parts = (
        f"{turn['role']}\0{turn['content']}\0" + (json.dumps(calls, sort_keys=True, default=str) if calls else "")
        for turn in conversation.messages
        for calls in [turn.get("tool_calls")]
    )
    return xxhash.xxh3_64_intdigest(_unspaced("".join(parts)))


class Encoder:
    """A tokenizer, with the way that it frames a document and a conversation."""

    mode = EVERYONE
    """The most permissions that what it adds to a row allows."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", config: DataConfig, theirs: Collection[str] = ()) -> None:
        """`theirs` are the marks of a teacher with another tokenizer."""
        from tokenizers import Tokenizer

        self.tokenizer, self._config = tokenizer, config
        self.marks, self._theirs = marks_of(tokenizer), sorted(theirs)
        definition = tokenizer.backend_tokenizer.to_str()
        self._backend = Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        framed = self._backend.encode("a")
        self.start = framed.ids[: framed.special_tokens_mask.index(0)] if 0 in framed.special_tokens_mask else []
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.end = [] if end is None else [end]
        self._backend.post_processor = None  # it would trim the offsets of white space
        chat = [tokenizer.chat_template, config.chat_template_kwargs, config.reasoning, config.split_turns]
        self.key = digest(definition, self.start, self.end, tokenizer.special_tokens_map, [*chat, self._theirs])
        # SentencePiece puts a space of its own before every segment.
        self._adds_space = self.ids("a a") != self.ids("a") + self.ids(" a")

    def ids(self, text: str) -> list[int]:
        return list(self._backend.encode(text).ids)

    @property
    def fingerprint(self) -> str:
        """Of how it splits text, whatever files it came from."""
        definition = json.loads(self._backend.to_str())
        rules = [definition[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return digest(rules, self.start, self.end)

    @cached_property
    def vocabulary(self) -> str:
        """The same for all tokenizers that give each id the same token."""
        return digest(sorted(self._backend.get_vocab().items()))

    def without_start(self, ids: list[int]) -> list[int]:
        return ids[len(self.start) :] if ids[: len(self.start)] == self.start else ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def plain_text(self, ids: Sequence[int]) -> str:
        """Without special tokens."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def without_special_tokens(self, text: str) -> str:
        added = self.tokenizer.added_tokens_decoder.values()
        return re.sub(any_of({token.content for token in added if token.special} - {"<think>", "</think>"}), "", text)

    def as_read(self, record: Record) -> Record:
        """The teacher's encoder adds what only the teacher sees."""
        record = ids_or_text(record, self)
        turns = record.content.messages if self._theirs and isinstance(record.content, Conversation) else []
        said = "\n".join(turn["content"] for turn in turns if turn["role"] == "assistant")
        marks = (*record.marks, *(mark for mark in self._theirs if mark in said))
        if lacking := next((mark for mark in marks if self._backend.token_to_id(mark) is None), None):
            record.notices.add(Notice("marks", lacking))
        return record

    @cached_property
    def format(self) -> ChatFormat | PlainFormat:
        if self.tokenizer.chat_template:
            return ChatFormat(self.tokenizer, self._config)
        start, end = ("".join(str(self._backend.id_to_token(each)) for each in ids) for ids in (self.start, self.end))
        return PlainFormat(self.tokenizer, self._config, start, end)

    def document_segments(self, place: str, document: Document) -> Iterator[Segment]:
        text, first, content = "", True, xxhash.xxh3_64()
        for block in document.blocks:
            content.update(_unspaced(block))
            text, at = text + block, 0
            while len(text) - at > 2 * SEGMENT:
                window = (text, at + SEGMENT, at + 2 * SEGMENT)
                gap = _BETWEEN_WORDS.search(*window) or _BEFORE_PUNCTUATION.search(*window)
                cut = gap.start() if gap else at + 2 * SEGMENT
                yield Segment(place, text[at:cut], first=first, last=False)
                at, first = gap.end() if gap and self._adds_space else cut, False
            text = text[at:]
        if text:
            yield Segment(place, text, first=first, key=content.intdigest())

    def conversation_segments(
        self, place: str, conversation: Conversation, notices: set[Notice], *, as_prompt: bool = False
    ) -> list[Segment]:
        """With `as_prompt`, the last one ends where the next answer begins."""
        if as_prompt:
            conversation = conversation.without_blank_answer()
        with naming_the_row(place):
            examples = self.format.examples(conversation, notices, as_prompt=as_prompt) if conversation.messages else []
        if not all(is_unicode(example.text) for example in examples):
            raise UserError(f"{place}: the row holds half of a surrogate pair, such as \\ud83d. Mend or remove it.")
        key = key_of_turns(conversation)
        return [Segment(place, *each, alone=as_prompt and each is examples[-1], key=key) for each in examples]

    def prompt(self, place: str, conversation: Conversation, notices: set[Notice]) -> list[int]:
        """The ids up to where the next answer begins. Empty for a conversation with no turns."""
        return self.joined(self.conversation_segments(place, conversation, notices, as_prompt=True)[-1:])

    def joined(self, segments: list[Segment]) -> list[int]:
        return [token for ids, _ in self.tokenize(segments) for token in ids.tolist()]

    def tokenize(self, batch: list[Segment]) -> Iterator[tuple[np.ndarray, Any]]:
        """The ids and labels of each; a document has None for labels. Only the tokenizer works before this returns."""
        needs_offsets = any(segment.answers for segment in batch)
        encode = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
        try:
            return map(self._arrays, batch, encode([segment.text for segment in batch]))
        except Exception as error:  # `tokenizers` raises the bare class
            raise UserError(f"The tokenizer fails on text at or after {batch[0].place}: {error}") from error

    def _arrays(self, segment: Segment, encoding: Any) -> tuple[np.ndarray, np.ndarray | None]:
        if segment.tokenized:
            return segment.tokenized
        ids = encoding.ids
        if segment.answers is None:  # text that was formatted elsewhere may spell out its start and end token
            ids = self.start + self.without_start(ids) if segment.first else ids
            ids = ids + self.end if segment.last and ids[-1:] != self.end else ids
            return np.fromiter(ids, np.int32, len(ids)), None
        tokens = np.fromiter(ids, np.int32, len(ids))
        labels = np.full_like(tokens, IGNORE_INDEX)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        for start, end in segment.answers:
            inside = (ends > start) & (starts < end) & (start < end)
            labels[inside] = tokens[inside]
        for place, token in segment.stops:
            labels[np.flatnonzero(starts >= place)[:1]] = self._backend.token_to_id(token)
        return tokens, labels

    def stop_tokens(self, chats: list[Conversation], corpora: Iterable[Corpus], *, has_turns: bool) -> tuple[int, ...]:
        """`has_turns` if the template's end of turn matters even with no `chats`, as for rows that come tokenized.

        The `corpora` know those of rows with another template, and those that rows name.
        """
        named = sorted({name for corpus in corpora for name in names_of("stop", corpus.manifest.notices)})
        try:
            first = chats[0] if chats else Conversation([])
            tokens = self.format.stop_tokens(first, named) if chats or has_turns or named else []
        except BadRow as error:
            raise UserError(f"On a single prompt and answer, {error}") from None
        return tuple(dict.fromkeys([*self.tokenizer.convert_tokens_to_ids(tokens), *self.end]))


def ids_or_text(record: Record, encoder: Encoder) -> Record:
    """A row that has both ids and their text is read as the text if the ids are another tokenizer's."""
    if not isinstance(record.content, Tokenized):
        return record
    place, is_foreign = record.place, bool(record.vocabulary) and record.vocabulary != encoder.vocabulary
    if isinstance(text := record.text, Record) and (turns := record.conversation):
        record.notices.update(notice for notice in text.notices if notice.kind == "stop")
        ids = [token for each, _ in record.content.examples for token in each.tolist()]
        fits = _spell if record.vocabulary is None else _follow_the_template
        return _before_its_marks(text, turns) if is_foreign or not fits(ids, turns, encoder) else record
    if is_foreign and isinstance(text, Continuation):
        return replace(record, content=_tokenized(place, text, encoder))
    if is_foreign:
        raise UserError(f"{place}: the input_ids are another tokenizer's, and their text is gone. Generate again.")
    return record


def _before_its_marks(record: Record, turns: Conversation) -> Record:
    """Half of a call has no meaning under another template, and an answer that was cut off may as well end sooner."""
    if not (turns.truncated and record.marks):
        return record
    *earlier, answer = turns.messages
    thinking, rest = split_thinking(answer["content"])  # in which a mark is only mentioned
    answer = answer | {"content": thinking + re.split(any_of(record.marks), rest)[0]}
    return replace(record, content=replace(turns, messages=[*earlier, answer]), marks=())


def _spell(ids: list[int], turns: Conversation, encoder: Encoder) -> bool:
    """Another tool's ids may have come through any template."""
    text = "".join(encoder.decode(ids).split())
    openings = [opening for turn in turns.messages if (opening := "".join(turn["content"].split())[:_OPENING])]
    return not openings or any(opening in text for opening in openings)


def _follow_the_template(ids: list[int], turns: Conversation, encoder: Encoder) -> bool:
    """Those from `generate` stand among rows of text, which go through this run's template."""
    try:
        prompt = encoder.prompt("", replace(turns, messages=turns.messages[:-1], truncated=False), set())
    except UserError:  # then there is no other way to read the row
        return _spell(ids, turns, encoder)
    return ids[: len(prompt)] == prompt


def _tokenized(place: str, text: Continuation, encoder: Encoder) -> Tokenized:
    whole = text.prompt + (text.answer.rstrip("\ufffd") if text.truncated else text.answer)
    ((ids, labels),) = encoder.tokenize([Segment(place, whole, [(len(text.prompt), len(whole))])])
    own = encoder.tokenizer.get_added_vocab().get(text.stop_token) if text.stop_token else None
    start, end = encoder.start, [] if text.truncated else encoder.end if own is None else [own]
    framed = [*start, *ids, *end], [*[IGNORE_INDEX] * len(start), *labels, *end]
    return Tokenized([(np.array(framed[0], np.int32), np.array(framed[1], np.int32))])
