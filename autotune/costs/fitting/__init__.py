"""Fit a prediction's constants, and infer unknown software settings, from measured runs."""
