"""One module for each format, which `config/formats.py` lists.

`locate(path)` recognizes the format, and `read(located, cache_dir)` gives a `Found`. `FILES` holds the patterns of its
files, and `LOOKS_LIKE` tells a user what it is known by. Most formats also have a writer.
"""
