"""Changes to a world and to the call of its model. Each is undone when its `Scene` ends."""

import contextlib
import copy
import functools
import inspect
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.autograd import forward_ad

_TABLES = "__dict__", "_modules", "_parameters", "_buffers"


class Scene(contextlib.ExitStack):
    """`around` are functions that take a function of the input, and return one to call instead.

    `relaxed` are contexts that only our own call gets, since they must not change our verdict.
    `may_miss` lets us leave a trace whose guards hold, and `may_be_stale` lets it be wrong.
    """

    def __init__(self, world, random):
        super().__init__()
        self.world, self.model, self.random = world, world.model, random
        self.x = torch.linspace(-1, 1, 12).view(3, 4)
        self.keywords = {"other": self.x + 1, "argument": world.Box(2), "dtype": torch.float32}
        self.around, self.relaxed = [], []
        self.may_miss = self.may_be_stale = False

    def find(self, path):
        return eval(path, vars(self.world))

    def value(self):
        """Often what is there already, or equal to that and of another type."""
        return self.random.choice([2, 2, 2.0, 3, 0, True, -1, 1000])

    def set(self, owner, name, value):
        tables = (getattr(owner, table, ()) for table in _TABLES)
        is_slot = inspect.isdatadescriptor(inspect.getattr_static(type(owner), name, None))
        if is_slot or any(name in table for table in tables):
            self.callback(setattr, owner, name, getattr(owner, name))
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def keep_contents(self, container):
        before = copy.copy(container)
        refill = getattr(container, "update", None) or container.extend
        self.callback(lambda: (container.clear(), refill(before)))
        return container


def _set(path, *choices):
    """To one of these expressions, or else to a number."""

    def change(scene):
        owner, _, name = path.rpartition(".")
        value = scene.find(scene.random.choice(choices)) if choices else scene.value()
        scene.set(scene.find(owner) if owner else scene.world, name, value)

    return change


def _edit(path, *edits):
    def change(scene):
        names = {"it": scene.keep_contents(scene.find(path)), "value": scene.value()}
        with contextlib.suppress(LookupError):  # An earlier change has taken it away.
            exec(scene.random.choice(edits), vars(scene.world), names)

    return change


def _reload(path, other):
    def change(scene):
        scene.set(scene.find(path), "__code__", scene.find(other).__code__)

    return change


def _inside(make):
    return lambda scene: scene.enter_context(make(scene))


def _setting(read, write, value):
    def change(scene):
        scene.callback(write, read())
        write(value)

    return change


def _keyword(name, *choices):
    def change(scene):
        scene.keywords[name] = eval(scene.random.choice(choices), vars(scene.world), {"x": scene.x})

    return change


def _input(*choices):
    def change(scene):
        scene.x = eval(scene.random.choice(choices), {"x": scene.x, "torch": torch})

    return change


def _hook(scene):
    module = scene.find(scene.random.choice(["model.act", "model.first", "model.block[-1]"]))
    if scene.random.random() < 0.5:
        scene.enter_context(module.register_forward_hook(lambda module, args, y: y * 2))
    else:
        scene.enter_context(module.register_forward_pre_hook(lambda module, args: args[0] + 1))


def _data(scene):
    weight = scene.find(scene.random.choice(["model.second.weight", "model.offset"]))
    make = scene.random.choice([torch.t, torch.clone, torch.Tensor.double, lambda w: w[:1]])
    scene.set(weight, "data", make(weight.data))


def _new_dict(scene):
    owner = scene.find(scene.random.choice(["model.box", "model.block[-1]"]))
    changed = scene.random.choice([{}, {"value": 3, "negative_slope": 0.1}])
    scene.set(owner, "__dict__", vars(owner) | changed)


def _in_another_thread(scene):
    value, local = scene.value(), scene.world.LOCAL

    def elsewhere(call, x):
        def work():
            local.value = value
            with torch.no_grad():
                return call(x)

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    scene.around.append(lambda call: functools.partial(elsewhere, call))


def _transformed(scene):
    def with_tangent(call):
        def run(x):
            with forward_ad.dual_level():
                result = call(forward_ad.make_dual(x, torch.ones_like(x)))
                return tuple(forward_ad.unpack_dual(result))

        return run

    transforms = [
        lambda call: lambda x: torch.vmap(call)(torch.stack([x, x * 2])),
        lambda call: lambda x: torch.func.jvp(call, (x,), (torch.ones_like(x),)),
        lambda call: torch.func.grad(lambda x: call(x).sum()),
        torch.func.functionalize,
        with_tangent,
    ]
    if not scene.around:
        scene.around.append(transform := scene.random.choice(transforms))
        scene.may_miss |= transform is with_tangent


class _Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if function is torch.Tensor.tanh else result


@contextlib.contextmanager
def tf32():
    """`set_float32_matmul_precision` could not put back the default, which is none."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before


@contextlib.contextmanager
def _more_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


_NUMBERS = """model.number model.count model.box.value model.box.inner.value model.slots.value
model.record.value model.config.stored model.optional model.box.extra model.unread
Model.of_class model.of_class Base.of_base Model.of_base Model.optional Box.extra Model.unread
model.first.weight.scale model.block[-1].negative_slope model.closure.__closure__[0].cell_contents
model.bound.__self__.value NUMBER UNREAD library.value library.unread LOCAL.value
BaseHelper.inherited Helper.inherited model.helper.inherited"""
_ITEMS = "it['a'] = value", "it['z'] = value", "del it['b']", "it['a'] = it.pop('a')"
_SEQUENCES = "it[0] = value", "it.append(value)", "it.pop()", "it.reverse()"

CHANGES = {
    **{path: _set(path) for path in _NUMBERS.split()},
    **{
        path: _set(path, *choices)
        for path, *choices in [
            ("model.flag", "False", "True", "1"),
            ("model.word", "'cos'", "''.join('sin')"),
            ("model.nothing", "0", "None"),
            ("model.dtype", "torch.int64", "torch.float16", "torch.float32"),
            ("model.colour", "Colour.BLUE", "Colour.RED"),
            ("model.pair", "(1, 3)", "(1, 2, 0)", "[1, 2]", "tuple([1, 2])"),
            ("model.items", "[2, 3]", "(2, 3)", "[3, 3]"),
            ("model.table", "{'a': 2, 'b': 3}", "{'b': 3, 'a': 2}", "{'a': 3}"),
            ("model.point", "Point(2, 4)", "Point(3, 3)"),
            ("model.record", "Record(2)", "Record(3)", "Box(2)"),
            ("model.other_box", "Box(2)", "model.box"),
            ("model.marker", "object()", "None"),
            ("model.training", "True", "False"),
            ("model.act", "nn.ReLU().eval()", "nn.Tanh()", "nn.ReLU(inplace=True)"),
            ("model.second", "nn.Linear(4, 4)", "nn.Linear(4, 4, bias=False)", "model.first"),
            ("model.second.weight", "nn.Parameter(torch.eye(4))", "model.first.weight"),
            ("model.second.weight.requires_grad", "False"),
            ("model.second.bias", "None"),
            ("model.offset", "torch.zeros(4)", "torch.ones(1)", "torch.ones(4).long()"),
            ("model.closure", "closure_of(2)", "closure_of(3)", "scaled"),
            ("model.function", "torch.cos", "torch.sin", "scaled", "torch.Tensor.exp"),
            ("model.partial", "functools.partial(scaled, factor=4)", "functools.partial(halved)"),
            ("model.bound", "Box(2).add", "Box(3).add", "OtherBox(2).add"),
            ("model.pools", "[torch.Tensor.mean]", "[torch.Tensor.amax]", "[torch.amax]"),
            ("model.helper", "Helper()", "OtherHelper()"),
            ("model.act.__class__", "nn.Tanh", "nn.ReLU"),
            ("model.box.__class__", "OtherBox"),
            ("model.helper.__class__", "OtherHelper"),
            ("model.act.forward", "torch.sin"),
            ("model.helper.apply", "torch.sin"),
            ("scaled", "halved"),
            ("scaled.__defaults__", "(3,)", "(2,)"),
            ("shifted.__kwdefaults__", "{'shift': 3}", "{'shift': 2}"),
            ("decorated.__wrapped__.__defaults__", "(3,)"),
            ("KIND", "OtherBox", "Slots"),
            ("MISSING", "object()"),
            ("abs", "lambda n: 5"),
        ]
    },
    **{
        f"the contents of {path}": _edit(path, *edits)
        for path, edits in [
            *((f"model.{name}", _ITEMS) for name in ("table", "ordered", "counts")),
            *((f"model.{name}", _SEQUENCES) for name in ("items", "queue")),
            ("SETTINGS", _ITEMS),
            ("REGISTRY[Box]", _ITEMS),
            ("COUNTED", ["it[Box] = 1", "it.clear()", "it[Slots] = value"]),
            ("model.lazy.table", ["it['value'] = value"]),
            ("model.members", ["it.discard('a')", "it.add('c')", "it.discard('b')"]),
            ("model.partial.keywords", ["it['factor'] = value"]),
            ("shifted.__kwdefaults__", ["it['shift'] = value"]),
            (
                "model.layers._modules",
                ["it['2'] = nn.ReLU()", "it['0'] = nn.ReLU()", "del it['1']"],
            ),
            ("model.block._modules", ["it['3'] = nn.Tanh()", "it['0'] = it.pop('0')"]),
        ]
    },
    "a function's code": _reload("halved", "Model.static"),
    "a called function's code": _reload("scaled", "halved"),
    "a method's code": _reload("Model.method", "negated"),
    "a static method's code": _reload("Model.static", "halved"),
    "a helper's code": _reload("Helper.apply", "negated"),
    "a wrapped function's code": _reload("decorated.__wrapped__", "halved"),
    "an equal item of another type": _set("model.pair", "(True, 2)", "(1.0, 2)"),
    "a hook": _hook,
    "a weight's data": _data,
    "an instance's dict": _new_dict,
    "the dtype argument": _keyword("dtype", "torch.int64", "torch.bfloat16", "torch.float32"),
    "a further keyword": _keyword("further", "1", "None"),
    "an object argument": _keyword("argument", "Box(3)", "OtherBox(2)", "Record(2)"),
    "a second tensor": _keyword("other", "x", "x.long()", "1.0", "x * 2", "model.offset"),
    "the input": _input("x[None]", "x.double()", "x * 2", "x.mT.contiguous().mT"),
    "autocast": _inside(lambda scene: torch.autocast("cpu")),
    "the default device": _inside(lambda scene: torch.device(scene.random.choice(["meta", "cpu"]))),
    "a function mode": _inside(lambda scene: _Doubling()),
    "hooks on saved tensors": _inside(
        lambda scene: torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    ),
    "the default dtype": _setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "TF32": lambda scene: scene.enter_context(tf32()),
    "determinism": _setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "another thread": _in_another_thread,
    "a transform": _transformed,
    "inference mode": lambda scene: scene.relaxed.append(torch.inference_mode),
    "the number of threads": lambda scene: scene.relaxed.append(_more_threads),
}

#: Dynamo's guards may hold after these although the trace is stale. A loaded trace sees some.
OVERLOOKED = {"model.marker", "MISSING", "abs", "Model.of_base", "Helper.inherited"}
CAUGHT_BY_US_ALONE = {"a method's code", "a helper's code", "model.pools"}
#: A loaded trace compares values exactly, where Dynamo asks only for equal tuples.
INEXACT = {"an equal item of another type"}
#: A file's traces hold only for the classes that it was saved with, whatever of them they read.
EDITS = {"Model.optional", "Box.extra", "a static method's code"}
