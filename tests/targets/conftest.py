import pytest

from fxsplit_backend.targets.build import Engine
from fxsplit_backend.testing import Conformance


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A conformance test in which the target served no call does not count as passed."""
    if not isinstance(item.instance, Conformance):
        return (yield)
    served, run = [], Engine.run

    def noting(engine, inputs):
        results = run(engine, inputs)
        served.append(isinstance(results, tuple | list))
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "run", noting)
        yield
    if not any(served):
        pytest.skip("equal to eager, but the target served no call")
