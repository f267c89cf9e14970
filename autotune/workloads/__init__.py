"""Private: the programs that trials run, and the only code that imports torch."""
