"""Draw the speed-ups in JSON files of `benchmarks.compare` as an SVG bar chart."""

import argparse
import json
from pathlib import Path

import jinja2

_COLOURS = {
    "fxsplit": "#d9480f",
    "openvino-export": "#1c7ed6",
    "onnxruntime-export": "#74c0fc",
    "openvino-backend": "#5f3dc4",
    "inductor-freezing": "#495057",
    "inductor": "#adb5bd",
}

_SVG = """\
{% set row = 13 * colours|length + 14 %}{% set height = row * cases|length + 60 -%}
<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{{ height }}" font-family="sans-serif"
 font-size="11"><rect width="100%" height="100%" fill="white"/>
<text x="130" y="18" font-size="13">Speed-up over eager, in float32</text>
{% for case, rows in cases.items() %}{% set top = 34 + row * loop.index0 -%}
<text x="122" y="{{ top + row // 2 }}" text-anchor="end">{{ case }}</text>
{% for name, colour in colours.items() %}{% if rows.get(name, {}).speedup -%}
{% set width = (rows[name].speedup * scale)|round(1) %}{% set y = top + 13 * loop.index0 -%}
<rect x="130" y="{{ y }}" width="{{ width }}" height="11" fill="{{ colour }}"/>
<text x="{{ 134 + width }}" y="{{ y + 10 }}">{{ "%.2f"|format(rows[name].speedup) }}</text>
{% endif %}{% endfor %}{% endfor -%}
<path d="M{{ 130 + scale }} 28V{{ height - 30 }}" stroke="black" stroke-dasharray="3"/>
<text x="{{ 130 + scale }}" y="{{ height - 16 }}" text-anchor="middle">eager</text>
{% for name, colour in colours.items() -%}
<rect x="620" y="{{ 18 + 16 * loop.index }}" width="11" height="11" fill="{{ colour }}"/>
<text x="636" y="{{ 28 + 16 * loop.index }}">{{ name }}</text>
{% endfor %}</svg>
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    documents = [json.loads(path.read_bytes()) for path in args.results]
    cases = {case: rows for document in documents for case, rows in document["cases"].items()}
    colours = {n: c for n, c in _COLOURS.items() if any(n in rows for rows in cases.values())}
    most = max(rows[n].get("speedup", 1) for rows in cases.values() for n in _COLOURS if n in rows)
    template = jinja2.Template(_SVG, autoescape=True)
    args.picture.write_text(template.render(cases=cases, colours=colours, scale=round(440 / most)))


if __name__ == "__main__":
    main()
