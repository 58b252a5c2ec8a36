"""Draws the picture in docs/profiling.md from a trace that `fxsplit profile --trace` wrote.

python -m benchmarks.draw_timeline trace.json docs/images/timeline.svg
"""

import argparse
import json
from html import escape
from pathlib import Path

_WIDTH, _MARGIN, _ROW, _CHARACTER = 1400, 10, 22, 6.8
_COLOURS = {
    "user_annotation": "#a9c8f0",
    "cpu_op": "#d5d5d5",
    "module": "#b7dfb9",
    "engine_kernel": "#f6c98b",
}
_TRACKS = {
    "the calling thread: pieces, engine calls and PyTorch's operators": (
        "user_annotation",
        "cpu_op",
    ),
    "inside the engine: modules and kernels": ("module", "engine_kernel"),
}
_DEEPEST_OPERATOR = 3


def draw(events: list[dict]) -> str:
    """The span of the pieces, with one row for each level of nesting."""
    start = min(event["ts"] for event in events if event["name"].startswith("_run_on_"))
    shown = [e for e in events if e.get("cat") in _COLOURS and e["ts"] >= start]
    length = max(event["ts"] + event["dur"] for event in shown) - start
    scale = (_WIDTH - 2 * _MARGIN) / length
    parts = [
        _text(_MARGIN + t * scale, 0, f"|{t // 1000} ms") for t in range(0, int(length), 20_000)
    ]
    row = 1
    for title, kinds in _TRACKS.items():
        parts.append(_text(_MARGIN, row, title))
        ends: list[float] = []
        top = row = row + 1
        for event in sorted(shown, key=lambda event: (event["ts"], -event["dur"])):
            ends = [end for end in ends if end > event["ts"]]
            too_deep = event["cat"] == "cpu_op" and len(ends) >= _DEEPEST_OPERATOR
            if event["cat"] in kinds and event["dur"] * scale >= 1 and not too_deep:
                x = _MARGIN + (event["ts"] - start) * scale
                parts.append(_slice(event, x, top + len(ends), event["dur"] * scale))
                ends.append(event["ts"] + event["dur"])
                row = max(row, top + len(ends))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {row * _ROW + _MARGIN}" '
        'font-family="monospace" font-size="11">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _slice(event: dict, x: float, row: int, width: float) -> str:
    name, room = event["name"], int((width - 4) / _CHARACTER)
    if event["cat"] == "module" and len(name) > room:
        name = name.rpartition(".")[2]
    return (
        f'<rect x="{x:.1f}" y="{row * _ROW}" width="{width:.1f}" height="{_ROW}" '
        f'fill="{_COLOURS[event["cat"]]}" stroke="white" stroke-width="0.6"/>'
    ) + (_text(x + 3, row, name[:room]) if room >= min(4, len(name)) else "")


def _text(x: float, row: int, text: str) -> str:
    return f'<text x="{x:.1f}" y="{row * _ROW + 15}">{escape(text)}</text>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    events = json.loads(arguments.trace.read_bytes())["traceEvents"]
    arguments.picture.write_text(draw(events), encoding="utf-8")
