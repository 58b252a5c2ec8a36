"""`fxsplit bench --precision`: speed against error, for each precision."""

import argparse
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.cli.models import twin_of
from fxsplit_backend.cli.outcome import error_of
from fxsplit_backend.cli.samples import Arguments
from fxsplit_backend.cli.timing import take_turns
from fxsplit_backend.errors import FxsplitWarning
from fxsplit_backend.files.whole import write_whole
from fxsplit_backend.option_parser import TOLERANCES
from fxsplit_backend.report import record, words
from fxsplit_backend.serving import accelerate, warm_up

#: Where `all` tries more tolerances than the default.
_SWEPT = {"int8": (0.02, 0.05, 0.1, 0.2)}
#: One sample in so many is kept out of the warm-up, and gives the error.
_KEPT_OUT = 3
_BAR = 24


@dataclass(frozen=True)
class Point:
    label: str
    speed_up: float
    error: float
    bytes_saved: int


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def show_trade(
    arguments: argparse.Namespace, options: dict[str, Any], model: Any, samples: list[Arguments]
) -> None:
    tests = samples[::_KEPT_OUT]
    typical = [call for index, call in enumerate(samples) if index % _KEPT_OUT] or tests
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    with blamed_on(f"{arguments.model} fails on a sample"):
        want = _results(module, tests)
        for args, kwargs in typical:
            module(*args, **kwargs)
    runners, facts = {"eager": module}, {"eager": (0.0, 0)}
    for label, settings in _settings(arguments.precision, options).items():
        fast = accelerate(twin_of(module), settings, dynamic=arguments.dynamic)
        with blamed_on(f"cannot compile {arguments.model}", is_quiet=False), record() as report:
            said = _warm_up(fast, typical)
            error = error_of(module, settings.get("precision"), _results(fast, tests), want)
        pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
        notes = [piece["notes"].get("precision", {}) for piece in pieces]
        for message in said:
            print(f"{label}: {message}", flush=True)
        if label == "float32" or any("share_of_layers" in note for note in notes):
            runners[label] = fast
            facts[label] = error, sum(note.get("bytes_saved", 0) for note in notes)
    calls = [functools.partial(_results, runner, tests[:4]) for runner in runners.values()]
    rounds = take_turns(calls, arguments.seconds * len(calls) / 2)
    speed_ups = [statistics.median(r[0] / r[i] for r in rounds) for i in range(len(calls))]
    points = [Point(n, speed, *facts[n]) for n, speed in zip(runners, speed_ups, strict=True)]
    print("", *_table(points), "", _basis(arguments, len(typical), len(tests), samples), sep="\n")
    if arguments.chart is not None:
        write_whole(arguments.chart, _chart(arguments.model, points))


def _settings(wanted: Sequence[str], options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    others = {key: value for key, value in options.items() if key not in ("precision", "tolerance")}
    found = {"float32": others}
    precisions, swept = (TOLERANCES, _SWEPT) if "all" in wanted else (wanted, {})
    for precision in precisions:
        usual = swept.get(precision, (TOLERANCES[precision],))
        for tolerance in (options["tolerance"],) if "tolerance" in options else usual:
            lower = {"precision": precision, "tolerance": tolerance}
            found[f"{precision} within {tolerance:g}"] = others | lower
    return found


def _warm_up(model: Any, calls: Sequence[Arguments]) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FxsplitWarning)
        with warm_up():
            _results(model, calls)
    return list(dict.fromkeys(str(w.message) for w in caught if w.category is FxsplitWarning))


def _results(model: Any, calls: Sequence[Arguments]) -> list[torch.Tensor]:
    leaves = _torch.tree_leaves([model(*args, **kwargs) for args, kwargs in calls])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _table(points: Sequence[Point]) -> list[str]:
    fastest = max(point.speed_up for point in points)
    lines = [f"{'precision':<18}{'error':>8}{'weights saved':>15}{'speed-up':>10}"]
    for point in points:
        saved = words.size(point.bytes_saved) if point.bytes_saved else "-"
        bar = "#" * round(_BAR * point.speed_up / fastest)
        lines.append(
            f"{point.label:<18}{point.error:>8.1e}{saved:>15}{point.speed_up:>9.2f}x  {bar}"
        )
    return lines


def _basis(
    arguments: argparse.Namespace, typical: int, tests: int, samples: list[Arguments]
) -> str:
    if len(samples) > 1:
        return f"{typical} sample(s) warmed up. The error is the worst on {tests} other(s)."
    kind = "One sample" if arguments.samples else "A made-up input"
    return (
        f"{kind} calibrates nothing, and says little of the error: give real ones with --samples."
    )


_SVG = """\
<svg xmlns="http://www.w3.org/2000/svg" width="720" height="420" font-family="sans-serif"
 font-size="12"><rect width="100%" height="100%" fill="white"/>
<text x="60" y="24" font-size="14">{{ title }}</text>
{% for x, text in errors %}<path d="M{{ x }} 50V360" stroke="#ddd"/>
<text x="{{ x }}" y="378" text-anchor="middle">{{ text }}</text>
{% endfor %}{% for y, text in speeds %}<path d="M60 {{ y }}H540" stroke="#ddd"/>
<text x="52" y="{{ y + 4 }}" text-anchor="end">{{ text }}</text>
{% endfor %}<text x="300" y="402" text-anchor="middle">relative error</text>
<text transform="translate(16 205) rotate(-90)" text-anchor="middle">speed-up over eager</text>
{% for x, y, label in dots %}<circle cx="{{ x }}" cy="{{ y }}" r="8" fill="#d9480f"/>
<text x="{{ x }}" y="{{ y + 4 }}" text-anchor="middle" fill="white">{{ loop.index }}</text>
<text x="565" y="{{ 44 + 18 * loop.index }}">{{ loop.index }}. {{ label }}</text>
{% endfor %}</svg>
"""


def _chart(model: str, points: Sequence[Point]) -> str:
    """Errors go from 1e-4, where smaller ones stand too, to 1."""
    import jinja2

    top = math.ceil(max(point.speed_up for point in points))

    def x(error: float) -> float:
        return round(60 + 120 * (math.log10(min(max(error, 1e-4), 1)) + 4), 1)

    def y(speed_up: float) -> float:
        return round(360 - 310 * speed_up / top, 1)

    return jinja2.Template(_SVG, autoescape=True).render(
        title=words.printable(model),
        errors=[(x(1e-4), "0.0001 or less"), *((x(e), f"{e:g}") for e in (1e-3, 1e-2, 0.1, 1))],
        speeds=[(y(speed), f"{speed}x") for speed in range(0, top + 1, -(-top // 8))],
        dots=[(x(point.error), y(point.speed_up), point.label) for point in points],
    )
