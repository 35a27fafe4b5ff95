"""Draw docs/speed.svg from the first table in docs/benchmarks.md: python -m benchmarks.chart"""

import re
from pathlib import Path

from benchmarks.reductions import JOBS

DOCS = Path(__file__).parent.parent / "docs"
WIDTH, LEFT, TOP, ROW, BAR = 640, 130, 56, 44, 14
SERIES = {"ndfold": "#1f6fd0", "dask.array, tuned by hand": "#9aa3ad"}


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{words}</text>'


def bar(x, y, length, colour):
    return f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR}" rx="2" fill="{colour}"/>'


def main():
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    rows = {job: re.search(rf"\| {job} \| ([\d.]+) \| ([\d.]+) \|", page).groups() for job in JOBS}
    scale = (WIDTH - LEFT - 70) / max(float(seconds) for row in rows.values() for seconds in row)
    height = TOP + ROW * len(rows)
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(12, 20, "Seconds for a 1 GiB file")]
    for k, (name, colour) in enumerate(SERIES.items()):
        parts += [bar(LEFT + 90 * k, 30, BAR, colour), text(LEFT + 90 * k + 20, 42, name)]
        for n, row in enumerate(rows.values()):
            y, length = TOP + ROW * n + (BAR + 2) * k, float(row[k]) * scale
            parts += [bar(LEFT, y, length, colour), text(LEFT + length + 6, y + 12, row[k])]
    parts += [text(LEFT - 10, TOP + ROW * n + 20, job, "end") for n, job in enumerate(rows)]
    size, font = f'width="{WIDTH}" height="{height}"', 'font-family="sans-serif" font-size="13" fill="#222"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"]
    (DOCS / "speed.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
