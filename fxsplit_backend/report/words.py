"""Numbers and names as people read them."""

import json
import re
from collections.abc import Sequence
from typing import Any

_NUMBER_IN_PATH = re.compile(r"(?<![^.])\d+(?![^.])")
_FIGURE = re.compile(r"(?<= )(\d+(?:\.\d+)?(?:e[-+]\d+)?)(?![^ ,;)])")


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    shown = list(names) if len(names) <= most else [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def percent(share: float) -> str:
    """Never rounds a little to none, or nearly all to all."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}".replace(".0%", "%")


def percents(amounts: Sequence[float]) -> list[str]:
    """Each one's share, rounded so that they add up to 100."""
    exact = [1000 * amount / (sum(amounts) or 1) for amount in amounts]
    tenths = list(map(int, exact))
    by_remainder = sorted(range(len(exact)), key=lambda i: tenths[i] - exact[i])
    for index in by_remainder[: round(sum(exact)) - sum(tenths)]:
        tenths[index] += 1
    pairs = zip(tenths, exact, strict=True)
    return [percent((rounded if 0 < rounded < 1000 else real) / 1000) for rounded, real in pairs]


def size(n_bytes: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = max(p for p in range(len(units)) if p == 0 or n_bytes >= 1024**p)
    return f"{n_bytes / 1024**power:.1f}".removesuffix(".0") + f" {units[power]}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return (
        f"{seconds * scale:,.0f} {unit}"
        if seconds * scale >= 100
        else f"{seconds * scale:.3g} {unit}"
    )


def rate(per_second: float | None) -> str:
    if per_second is None:
        return "-"
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def note(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {note(item)}" for key, item in value.items())
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return "; ".join(map(note, value))
    if isinstance(value, float) and (value.is_integer() or abs(value) >= 100):
        return f"{value:.0f}"
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value)


def module_pattern(path: str | None) -> str:
    """ "layers.3.mlp" becomes "layers.*.mlp", which `exclude_modules` takes too."""
    return _NUMBER_IN_PATH.sub("*", path or "")


def block_pattern(path: str) -> str:
    """The same, but a layer that is known only by its number keeps that."""
    block, dot, layer = path.rpartition(".")
    return module_pattern(block) + dot + layer


def without_figures(sentence: str) -> tuple[str, ...]:
    return tuple(_FIGURE.split(sentence)[::2])


def with_ranges(sentences: Sequence[str]) -> str:
    """Sentences that differ only in their figures, as one: "it differs by 1.2e-02 to 3.4e-02"."""
    parts = []
    for column in zip(*map(_FIGURE.split, sentences), strict=True):
        same = len(set(column)) == 1
        parts.append(column[0] if same else f"{min(column, key=float)} to {max(column, key=float)}")
    return "".join(parts)


def printable(line: str) -> str:
    """One line, with no control character left for a terminal to obey."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in line)


def shortened(line: str, most: int) -> str:
    return line if len(line) <= most else f"{line[: most - 3]}..."
