"""Finding the files of `data.path`, and reading their rows."""
