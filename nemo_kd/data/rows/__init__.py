"""What a row means. Every shape comes down to a document, a conversation, or ids."""

from nemo_kd.data.rows.content import BadRow, Continuation, Conversation, Document, Message, Record, Tokenized
from nemo_kd.data.rows.prompts import is_prompt_alone, without_blank_answer
from nemo_kd.data.rows.shapes import RowShapes
