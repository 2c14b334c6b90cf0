"""From a conversation to the text of an example, and the characters in it that the loss is taken over.

`formats` leads the way. `rewriting` prepares the turns, `dialect` spells them as the template expects, and `template`
runs the Jinja. `tracing` finds each piece of the conversation in the result, `answers` widens the assistant's pieces to
all that it would generate, and `stopping` ends each answer. `parsing` goes the other way, from text to a turn.
"""

from nemo_kd.data.chat.formats import ChatFormat, PlainFormat
