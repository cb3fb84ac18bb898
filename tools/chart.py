"""Draws docs/h100.svg from the table under "NVIDIA H100" in docs/performance.md: `python -m tools.chart`."""

import math
from pathlib import Path

PERFORMANCE = Path(__file__).parents[1] / "docs" / "performance.md"
_LABELS, _PER_DOUBLING, _ROW = 420, 64, 16


def rows_of(text: str) -> list[list[str]]:
    """The cells of the section's first table."""
    table = text.split("### NVIDIA H100\n")[1].split("--:|\n")[1].split("\n\n")[0]
    return [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines()]


def main() -> None:
    rows = [(label, ratio) for label, _, _, ratio, *_ in rows_of(PERFORMANCE.read_text()) if ratio]
    ticks, bottom = (0.5, 1, 2, 4, 8, 16, 32, 64), _ROW * (len(rows) + 2)

    def x(ratio: float) -> float:
        return round(_LABELS + _PER_DOUBLING * math.log2(ratio / ticks[0]), 1)

    parts = [f'<text x="{x(4)}" y="12" text-anchor="middle">cuDNN\'s time over miopy\'s</text>']
    for tick in ticks:
        parts.append(f'<path d="M{x(tick)} {_ROW + 4}V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 14}" text-anchor="middle">{tick}</text>')
    for place, (label, ratio) in enumerate(rows):
        y, (left, right) = _ROW * (place + 2), sorted((x(1), x(float(ratio))))
        parts.append(f'<text x="{_LABELS - 8}" y="{y + 4}" text-anchor="end">{label}</text>')
        parts.append(f'<path d="M{left} {y}H{right}" stroke="#1f6fb2" stroke-width="10"/>')
        parts.append(f'<text x="{right + 4:.1f}" y="{y + 4}">{ratio}</text>')
    size = f'viewBox="0 0 {x(ticks[-1]) + 30} {bottom + 22}" font-family="sans-serif" font-size="11"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        '<rect width="100%" height="100%" fill="#fff"/>',
        *parts,
    ]
    PERFORMANCE.with_name("h100.svg").write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    main()
