"""The pipeline beside the fastest peer in each work, as a table of ratios and as an SVG chart."""

from collections.abc import Sequence

from .measure import Row

LABELS, BARS, PAIR = 230, 380, 42
Pair = tuple[Row, Row]


def beside_fastest_peer(results: Sequence[Row]) -> list[Pair]:
    peers = sorted((row for row in results if row.tool in ("Debezium", "Flink")), key=lambda row: row.rate)
    fastest = {row.work: row for row in peers}
    return [(row, fastest[row.work]) for row in results if row.tool == "pipeline" and row.work in fastest]


def table(pairs: Sequence[Pair]) -> str:
    lines = ["| Work | Fastest peer | Times its rows/s | Times its rows/CPU-s |", "|---|---|--:|--:|"]
    for own, peer in pairs:
        thrift = peer.usage.cpu_seconds / own.usage.cpu_seconds
        lines.append(f"| {own.work} | {peer.tool} | {own.rate / peer.rate:.1f} | {thrift:.1f} |")
    return "\n".join(lines)


def chart(pairs: Sequence[Pair]) -> str:
    scale, shapes = BARS / max(row.rate for pair in pairs for row in pair), ['<text x="10" y="20">Rows a second</text>']
    for number, pair in enumerate(pairs):
        top = 34 + number * PAIR
        shapes.append(f'<text x="{LABELS - 10}" y="{top + 20}" text-anchor="end">{pair[0].work}</text>')
        for row, y, colour in zip(pair, (top, top + 17), ("#1f6feb", "#9aa4b1"), strict=True):
            width = row.rate * scale
            shapes.append(f'<rect x="{LABELS}" y="{y}" width="{width:.0f}" height="15" fill="{colour}"/>')
            shapes.append(f'<text x="{LABELS + width + 6:.0f}" y="{y + 12}">{row.rate / 1000:,.0f}k {row.tool}</text>')
    size = f'width="{LABELS + BARS + 110}" height="{40 + len(pairs) * PAIR}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
