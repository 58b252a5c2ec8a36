"""Changes a generated world again and again, and compares our verdict with Dynamo's each time."""

import contextlib
import functools
import math
import random
from collections import Counter
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list

import fxsplit_backend as fxsplit
from fxsplit_backend.frontend.guards import managers
from fxsplit_backend.runtime.worker import WORKER
from tests.frontend.guards.oracle.changes import (
    CAUGHT_BY_US_ALONE,
    CHANGES,
    EDITS,
    INEXACT,
    OVERLOOKED,
    Scene,
)
from tests.frontend.guards.oracle.world import STEPS, make_world
from tests.spies import served

_OPTIONS = {"targets": ["openvino"], "on_miss": "raise", "verify": False, "cache_dir": None}
#: Without these Dynamo overlooks hooks, a function's defaults and a weight's new data.
_THOROUGH = {
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
}
_STEPS_IN_A_MODEL = 22


class Oracle:
    """The guards that plain `torch.compile` makes for the scene's call."""

    def __init__(self, scene):
        def call(self, args, kwargs):
            return type(self).forward(self, *args, **kwargs)

        call.__code__ = call.__code__.replace()  # So that it has a cache of its own.
        with torch._dynamo.config.patch(_THOROUGH):
            compiled = torch.compile(call, backend="eager", fullgraph=True, dynamic=False)
            compiled(scene.model, (scene.x,), scene.keywords)
        [entry] = _debug_get_cache_entry_list(call.__code__)
        self._guards, self._call = entry.guard_manager, call

    def holds(self, scene, x):
        return self._guards.check({"self": scene.model, "args": (x,), "kwargs": scene.keywords})


def _wrapped(scene, call):
    return functools.reduce(lambda inner, wrap: wrap(inner), scene.around, call)(scene.x)


def _result(scene, call):
    try:
        return _wrapped(scene, call)
    except Exception as error:
        return error


def judge(scene, oracle):
    """Returns whether the trace was reused. Raises AssertionError if that was wrong."""
    verdicts = []

    def asking(x):
        # A dense copy may stand in for an argument with odd strides.
        verdicts.extend(oracle.holds(scene, each) for each in (x, x.contiguous()))
        with torch.compiler.set_stance("force_eager"):
            return scene.model(x, **scene.keywords)

    def ours(x):
        with contextlib.ExitStack() as stack:
            for context in scene.relaxed if not scene.around else ():
                stack.enter_context(context())
            return scene.model(x, **scene.keywords)

    wanted = _result(scene, asking)
    with fxsplit.record() as report:
        got = _result(scene, ours)
    is_reused = any(served(report))
    if not verdicts:  # A transform has refused the input.
        return False
    assert any(verdicts[:2]) or not is_reused, "the trace was reused although Dynamo's guards fail"
    assert is_reused or scene.may_miss or not verdicts[0], f"Dynamo's guards hold, but: {got}"
    assert served(report)[0] or not is_reused, "no engine ran"
    if (is_reused or not isinstance(got, Exception)) and not scene.may_be_stale:
        assert not isinstance(wanted, Exception), f"eager raises {wanted!r}"
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3, equal_nan=True)
    return is_reused


@torch.no_grad()
@WORKER.waiting()
def run(seed, file, *, new, serving, loaded):
    """Makes so many changes under a new trace, under a loaded one that has served, and between a
    `load` and its first call.

    Returns the counts of (which of the three, whether the trace was reused).
    """
    chance, counts = random.Random(seed), Counter()
    steps = chance.sample(STEPS, _STEPS_IN_A_MODEL)

    def change(world, oracle, kind):
        with Scene(world, chance) as scene:
            names = chance.sample(list(CHANGES), chance.choice([1, 1, 1, 2, 3]))
            try:
                for name in names:
                    with contextlib.suppress(
                        AttributeError, LookupError
                    ):  # An earlier one's doing.
                        CHANGES[name](scene)
                    scene.may_be_stale |= name in OVERLOOKED
                    scene.may_miss |= name in OVERLOOKED or name in CAUGHT_BY_US_ALONE
                    scene.may_miss |= kind == "loaded" and name in EDITS
                    scene.may_miss |= kind != "new" and name in INEXACT
                counts[kind, judge(scene, oracle)] += 1
                judge(scene, oracle)  # Now by a watch that has seen the change.
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, {kind}, after {names}: {error}") from error
        with Scene(world, chance) as scene:
            for _ in range(2):
                assert judge(scene, oracle), f"seed {seed}, {kind}: {names} was not undone"

    torch.compiler.reset()
    world = make_world(steps)
    with Scene(world, chance) as scene:
        fxsplit.accelerate(world.model, _OPTIONS)
        with fxsplit.warm_up():
            world.model(scene.x, **scene.keywords)
        fxsplit.save(world.model, file)
        oracle = Oracle(scene)
        assert judge(scene, oracle)
    for _ in range(new):
        change(world, oracle, "new")

    torch.compiler.reset()
    world = make_world(steps)
    with Scene(world, chance) as scene:
        fxsplit.load(world.model, file)
        oracle = Oracle(scene)
        assert judge(scene, oracle)
    for number in range(serving):  # The reads decide, but for the last few.
        with mock.patch.object(managers, "_MOST_READINGS", math.inf if number < serving - 5 else 1):
            change(world, oracle, "serving")
    for _ in range(loaded):
        fxsplit.load(world.model, file)
        change(world, oracle, "loaded")
    return counts
