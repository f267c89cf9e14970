"""One module for each tool. Its table of keys serves both reading and writing back."""
