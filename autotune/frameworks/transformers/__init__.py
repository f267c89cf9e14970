"""The Trainer of Hugging Face transformers."""
