"""Parses and edits users' scripts and configs, whichever tool they are for."""
