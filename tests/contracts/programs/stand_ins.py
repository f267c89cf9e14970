"""Lets a tool import the packages that only a GPU needs. Each name in them is a mock."""

import importlib.abc
import importlib.machinery
import sys
from unittest import mock

import torch._inductor.compile_fx  # noqa: F401  # or it would later try to use triton's stand-in


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.names:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        options = mock.MagicMock(__dataclass_fields__={})
        return mock.MagicMock(__version__="3.5.0", __path__=[], __spec__=spec, CUDAOptions=options)

    def exec_module(self, module):
        pass


def stand_in_for(*names):
    sys.meta_path.insert(0, StandIns(names))
