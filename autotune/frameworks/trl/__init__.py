"""TRL, whose trainers extend transformers' Trainer."""
