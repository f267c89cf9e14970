"""Private: scores and fits against measured runs."""
