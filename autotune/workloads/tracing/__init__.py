"""Runs real training code at full size as one rank of many, with no arithmetic and no weights."""
