"""What a row means. Every shape comes down to a document, a conversation, or ids; `shapes` lists them."""

from nemo_kd.data.rows.content import BadRow, Continuation, Conversation, Document, Message, Record, Tokenized
from nemo_kd.data.rows.shapes import RowShapes
