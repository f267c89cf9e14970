"""Private: read what users type and save, and say clearly what is wrong with it."""
