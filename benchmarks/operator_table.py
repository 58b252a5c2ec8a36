"""Prints docs/reference/operators.md from the sweep's summary. `make sweep` runs it."""

import json
from pathlib import Path

import jinja2

from fxsplit_backend.ir.verified_ops import SUMMARY, verified_entries


def page() -> str:
    operators: dict[str, set[str]] = {}
    for entry in sorted(verified_entries()):
        operator, dtype = entry.split()
        operators.setdefault(operator, set()).add(dtype)
    template = Path(__file__).with_name("operators.md.jinja").read_text()
    return jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        operators=operators, **json.loads(SUMMARY.read_text())
    )


if __name__ == "__main__":
    print(page(), end="")
