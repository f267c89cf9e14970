"""Private: the description of an answer, from which the terminal and the report both draw."""
