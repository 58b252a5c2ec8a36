import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.targets.ir_target import IrTarget
from tests.ir.rows.encoders import notes_of, rows_computed


class Compiled:
    """A model under `torch.compile` with no check, for the shape of its first call."""

    def __init__(self, model, target, regions, **options):
        options = {"targets": [target], "verify": False, "on_error": "raise", **options}
        self.model, self._regions = model, regions
        self._fast = torch.compile(model, backend="fxsplit", options={**options, "cache_dir": None})

    @torch.no_grad()
    def equals_eager(self, *inputs):
        with fxsplit.record() as self.report:
            got = self._fast(*inputs)
        torch.testing.assert_close(got, self.model(*inputs), atol=1e-5, rtol=1e-4, equal_nan=True)
        self.notes = notes_of(self.report)
        return got

    def rows(self, *inputs):
        """Of the first engine's linear layers. Its arguments are some of the call's."""
        target, region = self._regions[0]
        program = target.program_for(region)[0]
        return rows_computed(program, inputs or region.example_inputs)


@pytest.fixture
def compiled(target, monkeypatch):
    regions, usual = [], IrTarget.lower

    def lower(self, region):
        regions.append((self, region))
        return usual(self, region)

    monkeypatch.setattr(IrTarget, "lower", lower)
    return lambda model, **options: Compiled(model, target, regions, **options)
