#!/usr/bin/env python3
"""Measures step time against peak memory for one workload, in Cairn and PyTorch, and draws it as SVG.

Run it with a Python that has torch, transformers and peft:

    tradeoff.py build/bin/cairn-bench --offload /scratch --svg docs/images/time-vs-memory.svg

Each round runs every setting once, so that all see the same noise. Each is credited with its best round.
"""

import argparse
import math
import sys
from dataclasses import dataclass
from pathlib import Path

from compare import PEER, measure, peer_environment

WORKLOAD = ["long", "--dtype", "bf16"]
COLORS = {"Cairn": "#2f74c9", "Cairn with a budget": "#23946b", "PyTorch": "#d9534f"}
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 440, 60, 740, 50, 390


@dataclass
class Point:
    series: str
    label: str
    options: list[str]
    seconds: float = math.inf
    mib: float = math.inf


def make_points(directory: str) -> list[Point]:
    budget = "Cairn with a budget"
    return [
        Point("Cairn", "baseline", []),
        Point(budget, "", ["--budget", "8GiB"]),
        *(Point(budget, "", ["--budget", f"{mib}MiB"]) for mib in (550, 400, 350, 289)),
        Point("Cairn", "full", ["--checkpoint", "full"]),
        Point("Cairn", "budget and disk", ["--budget", "350MiB", "--offload", directory]),
        Point("PyTorch", "baseline", []),
        Point("PyTorch", "full", ["--checkpoint", "full"]),
    ]


def draw(points: list[Point]) -> str:
    max_mib = 200 * math.ceil(max(point.mib for point in points) / 200 + 0.3)
    max_seconds = math.ceil(max(point.seconds for point in points) + 0.2)

    def x(mib: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * mib / max_mib)

    def y(seconds: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * seconds / max_seconds)

    def text(left: int, top: int, words: str, anchor: str = "middle", color: str = "#333") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="{color}">{words}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        text(LEFT, 25, f"Time of one training step: {' '.join(WORKLOAD)}", "start"),
        text((LEFT + RIGHT) // 2, HEIGHT - 10, "Peak resident memory (MiB)"),
    ]
    for seconds in range(max_seconds + 1):
        parts += [
            f'<path d="M{LEFT} {y(seconds)}H{RIGHT}" stroke="#ddd"/>',
            text(LEFT - 8, y(seconds) + 4, f"{seconds} s", "end"),
        ]
    parts += [text(x(mib), BOTTOM + 18, str(mib)) for mib in range(0, max_mib + 1, 200)]
    for row, (series, color) in enumerate(COLORS.items()):
        parts.append(text(LEFT + 12, TOP + 20 + 18 * row, f"● {series}", "start", color))
        members = sorted((point for point in points if point.series == series), key=lambda point: point.mib)
        if not any(point.label for point in members):
            line = " ".join(f"{x(point.mib)},{y(point.seconds)}" for point in members)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{color}" stroke-width="2"/>')
        for point in members:
            parts.append(f'<circle cx="{x(point.mib)}" cy="{y(point.seconds)}" r="4" fill="{color}"/>')
            if point.label:
                shift = 20 if "--offload" in point.options else -10
                parts.append(text(x(point.mib), y(point.seconds) + shift, point.label, color=color))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bench", help="path of cairn-bench")
    parser.add_argument("--offload", required=True, metavar="DIR", help="a directory on a fast disk")
    parser.add_argument("--svg", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-rounds", type=int, default=1)
    args = parser.parse_args()

    points = make_points(args.offload)
    for round_index in range(args.rounds):
        for point in points:
            if point.series != "PyTorch":
                result = measure([args.bench, *WORKLOAD, *point.options], {})
            elif round_index < max(args.peer_rounds, 1):
                result = measure([sys.executable, PEER, *WORKLOAD, *point.options], peer_environment())
            else:
                continue
            point.seconds, point.mib = min(point.seconds, result["step_s"]), min(point.mib, result["peak_mib"])
    for point in points:
        extra = point.seconds / points[0].seconds - 1
        name = " ".join([point.series.split()[0], *point.options])
        print(f"{name}: {point.seconds:.3f} s ({extra:+.1%}), {point.mib:.0f} MiB")
    args.svg.write_text(draw(points), encoding="utf-8")


if __name__ == "__main__":
    main()
