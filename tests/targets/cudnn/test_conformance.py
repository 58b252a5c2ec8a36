"""The conformance suite on the cudnn target's translation, with the CPU interpreter as engine."""

import pytest

from fxsplit_backend.testing import Conformance
from tests.targets.cudnn.interpreter import Interpreted, interpret


class Forgetful(Interpreted):
    """Keeps no log of its calls, which would keep their weights alive."""

    def build(self, graph, device):
        return lambda memory: interpret(graph, memory)


@pytest.mark.slow
class TestInterpretedCuDNN(Conformance):
    target, cuts, random_graphs = Forgetful(), ("uncut", "thirds"), 15
