"""Serving with llama.cpp, which shares a model out between GPUs and the host's RAM."""
