"""A model of a few lines from `STEPS`, in a Python module of its own with all that those read."""

import itertools
import sys
from types import ModuleType

_NUMBERS = itertools.count()
_library = sys.modules["generated_library"] = ModuleType("generated_library")

#: Each is the right side of `y = ...` in the model's `forward`.
STEPS = [
    "y * self.number",
    "y + self.count",
    "-y if self.flag else y",
    "y.sin() if self.word == 'sin' else y.cos()",
    "y if self.nothing is None else y + 1",
    "y.to(self.dtype).float()",
    "y + 1 if self.colour is Colour.RED else y + 2",
    "y * sum(self.pair)",
    "y * self.items[0]",
    "y + len(self.items)",
    "y + sum(self.table.values())",
    "y + self.table['a']",
    "y + self.table.get('z', 0)",
    "y + next(iter(self.ordered.values()))",
    "y + self.counts['a']",
    "y + self.queue[0]",
    "y + self.view['a']",
    "y + 1 if 'a' in self.members else y",
    "y * self.box.value",
    "y * self.box.inner.value",
    "y * self.slots.value",
    "y * self.record.value",
    "y * self.point.x",
    "y * self.config.value",
    "y * self.lazy.value",
    "y * self.doubled",
    "y * self.of_class",
    "y * self.of_base",
    "y + getattr(self, 'optional', 0)",
    "y + 1 if hasattr(self.box, 'extra') else y",
    "y + 1 if isinstance(self.box, KIND) else y",
    "y + 1 if self.box is self.other_box else y",
    "y + 1 if self.marker is MISSING else y",
    "self.act(y)",
    "self.block(y)",
    "self.layers[0](y)",
    "sum(layer(y) for layer in self.layers)",
    "y * 2 if self.training else y",
    "self.second(y)",
    "y * self.first.weight.scale",
    "y + 1 if self.second.weight.requires_grad else y",
    "y + self.offset",
    "self.closure(y)",
    "self.function(y)",
    "self.partial(y)",
    "self.bound(y)",
    "y + self.pools[0](y, -1, keepdim=True)",
    "y * self.helper.inherited",
    "self.helper.apply(y)",
    "self.method(y)",
    "self.static(y)",
    "scaled(y)",
    "shifted(y)",
    "decorated(y)",
    "y * NUMBER",
    "y * SETTINGS['a']",
    "y * library.value",
    "y * LOCAL.value",
    "y * REGISTRY[Box]['a']",
    "y + len(COUNTED)",
    "y + abs(self.count)",
    "y + torch.ones(1)",
    "y.to(dtype).float()",
    "y + len(extra)",
    "y * argument.value",
    "y + other",
]

_SOURCE = """
import collections, dataclasses, enum, functools, threading, types
import torch
from torch import nn

class Colour(enum.Enum):
    RED = 1
    BLUE = 2

class Box:
    def __init__(self, value):
        self.value = value
    def add(self, y):
        return y + self.value

class OtherBox(Box):
    def add(self, y):
        return y - self.value

class Slots:
    __slots__ = ("value",)

@dataclasses.dataclass
class Record:
    value: int

Point = collections.namedtuple("Point", "x y")

class Config:
    def __getattribute__(self, name):
        return super().__getattribute__("stored" if name == "value" else name)

class Lazy:
    def __getattr__(self, name):
        if name != "value":
            raise AttributeError(name)
        return self.table[name]

class BaseHelper:
    inherited = 2

class Helper(BaseHelper):
    def apply(self, y):
        return y + y.sum(-1, keepdim=True)

class OtherHelper(BaseHelper):
    def apply(self, y):
        return y + y.mean(-1, keepdim=True)

def closure_of(factor):
    def times(y):
        return y * factor
    return times

def scaled(y, factor=2):
    return y * factor

def shifted(y, *, shift=2):
    return y + shift

def halved(y, factor=2):
    return y / factor

def negated(self, y):
    return -y

def twice(function):
    @functools.wraps(function)
    def wrapper(y):
        return function(function(y))
    return wrapper

@twice
def decorated(y, factor=2):
    return y - factor

NUMBER, SETTINGS, KIND, MISSING, LOCAL = 2, {"a": 2}, Box, object(), threading.local()
REGISTRY, COUNTED = {Slots: {}, Box: {"a": 2}}, {Slots: 1}
LOCAL.value = library.value = 2

class Base(nn.Module):
    of_base = 2

class Model(Base):
    of_class = 2

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.act = nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), nn.LeakyReLU(0.5))
        self.layers = nn.ModuleList([nn.Tanh(), nn.Sigmoid()])
        self.register_buffer("offset", torch.ones(4))
        self.first.weight.scale = 2
        self.number, self.count, self.flag, self.word, self.nothing = 2.0, 2, True, "sin", None
        self.dtype, self.colour, self.pair, self.items = torch.float32, Colour.RED, (1, 2), [2, 3]
        self.table, self.ordered = {"a": 2, "b": 3}, collections.OrderedDict(a=2, b=3)
        self.counts, self.queue = collections.defaultdict(int, a=2), collections.deque([2, 3])
        self.view, self.members = types.MappingProxyType(self.table), {"a", "b"}
        self.box, self.slots, self.record, self.point = Box(2), Slots(), Record(2), Point(2, 3)
        self.config, self.lazy, self.helper = Config(), Lazy(), Helper()
        self.box.inner, self.slots.value, self.config.stored = Box(2), 2, 2
        self.lazy.table, self.other_box, self.marker = {"value": 2}, self.box, MISSING
        self.closure, self.function, self.bound = closure_of(2), torch.sin, Box(2).add
        self.partial, self.pools = functools.partial(scaled, factor=3), [torch.Tensor.amax]
        self.eval()

    @property
    def doubled(self):
        return self.count * 2

    def method(self, y):
        return y * 3

    @staticmethod
    def static(y, factor=2):
        return y + factor

    def forward(self, x, other, argument, dtype=torch.float32, **extra):
        y = self.first(x)
BODY
        return y.tanh()
"""


def make_world(steps):
    """A new module each time, as a script is once another process imports it. It has `model`."""
    name = f"generated_world_{next(_NUMBERS)}"
    world = sys.modules[name] = ModuleType(name)
    world.library = _library
    body = "\n".join(f"        y = {step}" for step in steps)
    exec(compile(_SOURCE.replace("BODY", body), f"{name}.py", "exec"), vars(world))
    world.model = world.Model()
    return world
