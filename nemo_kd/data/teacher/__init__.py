"""The teacher's own sequence, where it differs from the student's: by a prompt that only it sees, or by its tokenizer.

`preparing` renders each row once more, as the teacher reads it. `spelling` knows a tokenizer's tokens as bytes, and
`translation` joins two tokenizers. `side` makes the teacher's sequence of any sample, with a map between their rows.
"""
