"""Private: the GPU catalogue, detection, CPU topology and link costs."""
