"""Private: run one trial in its own processes, read its metric and classify its end."""
