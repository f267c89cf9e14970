"""Stands in for xgrammar, which needs a GPU's libraries. vLLM only names its classes on import."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return object
