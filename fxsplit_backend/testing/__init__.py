"""The conformance suite that every target passes. It needs `pip install fxsplit[testing]`.

from fxsplit_backend.testing import Conformance

class TestMyEngine(Conformance):
    target = MyEngine()
"""

from fxsplit_backend.testing.callers import CallerTests
from fxsplit_backend.testing.programs import ProgramTests
from fxsplit_backend.testing.random_graphs import RandomGraphTests
from fxsplit_backend.testing.sweep.tests import SweepTests

__all__ = ["Conformance"]


class Conformance(ProgramTests, RandomGraphTests, SweepTests, CallerTests):
    """Subclass it in a pytest file and set `target`. The other settings are those of `Suite`."""
