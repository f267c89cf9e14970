"""The problem of `tune`: race the knobs of any command or function."""
