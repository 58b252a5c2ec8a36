"""The two ways from a program to the backend: `torch.compile`, and `make_fx`, which is quicker."""

import functools

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from fxsplit_backend import _torch
from fxsplit_backend._torch.recurrent import replace_stand_ins, traced_whole
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.graph.values import WEIGHT
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.runtime.graph import CompiledGraph


def compiled(program, target):
    """A function of one call's inputs. Nothing checks its results."""
    options = {"targets": [target], "verify": False, "cache_dir": None}
    options |= {"freeze_weights": program.frozen, "skip_padding": program.skips_padding}
    return (_through_dynamo if program.through_dynamo else _through_make_fx)(program, options)


def _through_dynamo(program, options):
    torch.compiler.reset()
    module = torch.nn.Module()
    for name, weight in program.weights.items():
        module.register_parameter(name, torch.nn.Parameter(weight.clone(), requires_grad=False))
    function = torch.compile(program.function, backend="fxsplit", options=options)

    def run(inputs):
        for position, x in enumerate(inputs):
            torch._dynamo.maybe_mark_dynamic(x, program.varying_axes(position))
        with traced_whole():
            return function(module, *inputs)

    return run


def _through_make_fx(program, options):
    settings = parse_options(options)
    weights = [weight.clone() for weight in program.weights.values()]
    graphs = []

    def run(inputs):
        graph = next((graph for fits, graph in graphs if fits(inputs)), None)
        if graph is None:
            module, fits = _trace(program, inputs)
            captured = CapturedGraph(module, "inference", settings, None)
            graphs.append((fits, graph := CompiledGraph(captured, settings.targets)))
        return graph([*inputs, *weights])

    return run


def _trace(program, inputs):
    """The functional ATen graph, and a test of whether it holds for other inputs."""
    count, env = len(inputs), ShapeEnv()
    mode = FakeTensorMode(shape_env=env)
    fakes = [_fake(mode, x, program.varying_axes(i)) for i, x in enumerate(inputs)]
    sizes = [_torch.expression(size) for fake in fakes for size in fake.shape]
    fakes += [_fake(mode, weight, []) for weight in program.weights.values()]

    def flat(*tensors):
        return program.run(tensors[:count], tensors[count:])

    with mode, enable_python_dispatcher(), traced_whole():
        module = make_fx(flat)(*fakes)
        if any(_torch.mutates(node.target) for node in module.graph.nodes):
            module = make_fx(torch.func.functionalize(flat))(*fakes)
    replace_stand_ins(module)
    module.graph.eliminate_dead_code()
    module.recompile()
    for node in module.graph.find_nodes(op="placeholder")[count:]:
        node.meta[WEIGHT] = True
    return module, functools.partial(_fits, env, sizes)


def _fake(mode, tensor, varying):
    if not varying:
        return mode.from_tensor(tensor, static_shapes=True)
    axes = [DimDynamic.DYNAMIC if i in varying else DimDynamic.STATIC for i in range(tensor.dim())]
    return mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(axes))


def _fits(env, sizes, inputs):
    pairs = list(zip(sizes, (size for x in inputs for size in x.shape), strict=True))
    values = {symbol: size for symbol, size in pairs if not isinstance(symbol, int)}
    same = all(traced == size for traced, size in pairs if isinstance(traced, int))
    return same and all(guard.expr.subs(values) == True for guard in env.guards)  # noqa: E712
