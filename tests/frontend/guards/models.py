import torch
from torch import nn

import fxsplit_backend as fxsplit
from tests.spies import served

X = torch.linspace(-1, 1, 16).view(2, 8)


class Model(nn.Module):
    """Two layers, and then `finish(model, y, ...)`."""

    def __init__(self, finish=lambda model, y: y, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.act, self.b = nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)
        vars(self).update(attributes, finish=finish)
        self.eval()

    def forward(self, x, *rest):
        return self.finish(self, self.b(self.act(self.a(x))), *rest)


def warm(model, *rest, **options):
    """Accelerated, and called often enough for each short cut to be in use."""
    fxsplit.accelerate(model, options)
    with fxsplit.warm_up():
        for _ in range(3):
            model(X, *rest)
    return model


def in_eager(call, *args):
    with torch.compiler.set_stance("force_eager"):
        return call(*args)


def assert_right(model, *rest, x=X):
    """Twice, since the second call takes another way."""
    for _ in range(2):
        with fxsplit.record() as report:
            got = model(x, *rest)
        torch.testing.assert_close(got, in_eager(model, x, *rest), rtol=1e-4, atol=1e-5)
        assert served(report)[0]
