"""From a conversation to the text of an example, and the characters in it that count.

`template` runs the Jinja, and `dialect` spells the turns as that template expects them. `tracing` finds each piece of
the conversation in the result, and `answers` widens the assistant's pieces to all that it would generate.
`stopping` ends each answer with a stop token, and `marks` leaves a part of one out. `parsing` goes the other way.
"""

from nemo_kd.data.chat.formats import ChatFormat, PlainFormat
from nemo_kd.data.chat.template import Example, Span
