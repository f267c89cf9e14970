"""Private: transformer shapes, from presets, Hugging Face configs or shape keys."""
