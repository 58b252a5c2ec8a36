"""Chooses the part of the conformance suite that runs by default. `-m slow` runs the rest."""

import zlib

import pytest

#: For each target, one in how many of its uncut tests runs, and one in how many of the cut ones.
SHARES = {"openvino": (1, 24), "onnxruntime": (3, 48), "eager": (16, 24), "numpy": (12, 48)}
#: Each takes a C++ compile.
ON_INDUCTOR = ("[embedding_of_many_tokens]", "[thirds-classifier]", "[uncut-size_depends_on_data]")
#: These have found faults that no uncut test shows.
ALWAYS = ("[even-tensor_subclass]",)
FEW_RANDOM_GRAPHS = 8


def runs_by_default(item):
    target = getattr(item.cls.target, "name", item.cls.target)
    if target not in SHARES:
        return item.name.endswith(ON_INDUCTOR)
    if item.name.endswith(ALWAYS):
        return True
    if "module_db" in item.name:
        return False
    cut = item.callspec.params.get("cut", "uncut") if hasattr(item, "callspec") else "uncut"
    return zlib.crc32(f"{target} {item.name}".encode()) % SHARES[target][cut != "uncut"] == 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name == "test_conformance.py" and not runs_by_default(item):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _few_random_graphs_by_default(request):
    if request.instance is not None and request.config.option.markexpr == "not slow":
        request.instance.random_graphs = FEW_RANDOM_GRAPHS
