"""One module for each format. `locate(path)` recognizes it, `read(location)` gives a `Found`, and most can write."""
