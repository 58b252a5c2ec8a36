"""Graphs with symbolic sizes, made without Dynamo."""

from torch.fx.experimental.proxy_tensor import make_fx

from fxsplit_backend.targets.build import Example


def traced(function, *args):
    """With a symbol for each size, from 2 up."""

    def results(*inputs):
        found = function(*inputs)
        return found if isinstance(found, tuple) else (found,)

    return Example(make_fx(results, tracing_mode="symbolic")(*args), args, {})
