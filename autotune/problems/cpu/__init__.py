"""The problem of `threads`: race the thread settings of an engine or a program."""
