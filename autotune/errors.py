"""The errors that callers are meant to catch. Each message names a cause and a remedy."""


class InvalidInput(ValueError):
    """An argument, flag or file cannot be used as given. The command line exits with 2."""


class NothingFits(RuntimeError):
    """There is no answer: nothing fits, or no trial ran. The command line exits with 1."""


def missing_extra(extra: str) -> str:
    """What to call an optional dependency that is absent, with the way to install it."""
    return f'the {extra} extra (in the checkout: pip install ".[{extra}]")'
