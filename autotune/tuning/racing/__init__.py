"""Racing: find the best of several noisy settings in few runs, and say how sure that is."""
