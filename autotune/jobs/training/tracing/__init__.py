"""Private: traces of real training code, and the memory and time that they come to on a GPU."""
