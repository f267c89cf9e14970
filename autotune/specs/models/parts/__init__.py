"""The parts of a block. Each says what it holds, does, saves and caches, and how it splits."""
