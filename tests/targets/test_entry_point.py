import pytest
import torch

import fxsplit_backend as fxsplit


@pytest.fixture
def vendor_package(tmp_path, monkeypatch):
    info = tmp_path / "vendor-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[fxsplit.targets]\nnumpy = examples.numpy_target:NumPy\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_a_vendors_target_is_found_by_name(vendor_package):
    fast = torch.compile(lambda x: x.tanh() + 1, backend="fxsplit", options={"targets": ["numpy"]})
    x = torch.randn(3)
    with fxsplit.record() as report:
        torch.testing.assert_close(fast(x), x.tanh() + 1)
    (piece,) = report.to_dict()["graphs"][0]["pieces"]
    assert (piece["target"], piece["calls"]["engine"]) == ("numpy", 1)


def test_a_vendors_target_is_suggested_for_a_misspelt_name(vendor_package):
    with pytest.raises(Exception, match="Did you mean 'numpy'"):
        torch.compile(torch.tanh, backend="fxsplit", options={"targets": ["nunpy"]})(torch.ones(1))
