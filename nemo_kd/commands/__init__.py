"""The commands. Each parses its arguments, calls a job and prints the result."""
