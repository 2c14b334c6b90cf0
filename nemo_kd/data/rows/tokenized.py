"""Rows of ids, with their labels and masks."""

import reprlib

import numpy as np

from nemo_kd.data.batching.samples import IGNORE_INDEX
from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.cells import as_list, parsed
from nemo_kd.data.rows.columns import Columns
from nemo_kd.data.rows.content import REPLY, BadRow, Tokenized

_MASKS = ("attention_mask", "completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_EXAMPLE_NUMBERS = ("attention_mask", "segment_ids", "document_ids", "sequence_id", "seq_idx")
_POSITIONS = ("position_ids", "input_pos")
_LENGTHS = ("seq_lengths", "seq_lens", "doc_lens", "lengths")
_STARTS = ("seq_start_id", "cu_seqlens", "cu_seq_lens", "cu_seq_lens_q")


def read_tokenized(row: Columns, column: str) -> Tokenized:
    ids = _integers(row, column)
    row.take_truncated()  # no end token is added to ids in any case
    row.take(REPLY)
    names = [name for name in ("labels", *_MASKS) if row.peek(name) is not None]
    # Columns with these names may also be metadata, such as the ids of the documents in a row.
    names += [name for name in (*_POSITIONS, *_EXAMPLE_NUMBERS) if len(_numbers(row, name)) == len(ids) > 0]
    given = {name: _integers(row, name, len(ids)) for name in dict.fromkeys(names)}
    labels = given.get("labels", ids)
    counted = labels != IGNORE_INDEX
    if (lowest := min(ids.min(initial=0), labels[counted].min(initial=0))) < 0:
        raise BadRow(f"the id {lowest} is negative. Only labels may be, and only as {IGNORE_INDEX}.")
    if (labels != ids)[counted].sum() > 3 and (labels[:-1] == ids[1:])[counted[:-1]].all():
        raise BadRow("labels are input_ids shifted by one. Give them unshifted, as Hugging Face does.")
    for name in given.keys() & _MASKS:
        counted &= given[name] != 0
    labels = np.where(counted, labels, np.int32(IGNORE_INDEX))
    real = np.flatnonzero(given["attention_mask"]) if "attention_mask" in given else np.arange(len(ids))
    starts = _starts(row, given, real, len(ids))
    examples = list(zip(np.split(ids[real], starts), np.split(labels[real], starts), strict=True))
    while len(examples) > 1 and len(examples[-1][0]) <= 1:  # each has the position 0
        if len(examples.pop()[0]):
            row.notices.add(Notice("metadata", "the padding that ends a row"))
    return Tokenized([example for example in examples if len(example[0])])


def _starts(row: Columns, given: dict[str, np.ndarray], real: np.ndarray, length: int) -> np.ndarray:
    """Where, among the `real` tokens of a row that was packed elsewhere, another example begins."""
    found = [np.flatnonzero(np.diff(given[name][real])) + 1 for name in given.keys() & _EXAMPLE_NUMBERS]
    for name in given.keys() & _POSITIONS:
        steps = np.diff(given[name][real])
        found.append(np.flatnonzero(steps <= 0) + 1)
        if (steps > 1).any():
            row.notices.add(Notice("positions", name))
    for name in (*_LENGTHS, *_STARTS):
        if _numbers(row, name):
            values = _integers(row, name)
            values = values[values >= 0]  # NeMo pads them with -1
            bounds = np.cumsum(values) if name in _LENGTHS else values
            if (np.diff(bounds) < 0).any() or bounds.max(initial=0) > length:
                raise BadRow(
                    f"{name} is {reprlib.repr(values.tolist())}, which doesn't fit {length} input_ids. "
                    f"If it doesn't mark packed examples, set data.rename.{name}=null."
                )
            found.append(np.searchsorted(real, bounds))
    return np.unique(np.concatenate(found)) if found else np.empty(0, int)


def _numbers(row: Columns, column: str) -> list[int]:
    values = parsed(row.peek(column))
    return values if isinstance(values, list) and values and isinstance(values[0], int | float) else []


def _integers(row: Columns, column: str, length: int | None = None) -> np.ndarray:
    values = as_list(row.take(column), column)
    try:
        numbers = np.array(values)
    except ValueError:  # ragged
        numbers = np.array(None)
    if numbers.ndim != 1 or numbers.dtype.kind not in "bif" or not (abs(numbers) < 2**31).all() or (numbers % 1).any():
        raise BadRow(f"{column} is {reprlib.repr(values)}. It must be a flat list of whole numbers below 2^31.")
    if length not in (None, len(numbers)):
        raise BadRow(f"{column} has {len(numbers)} entries and input_ids has {length}. Make them equal.")
    return numbers.astype(np.int32)
