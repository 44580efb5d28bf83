#!/usr/bin/env python3
"""Measures the step time of `cairn-lora train` at several budgets, and plots it as SVG.

    random_model.py 8b /scratch/8b --tokenizer DIRECTORY
    budget_sweep.py build/bin/cairn-lora /scratch/8b --budgets 1GiB 2GiB 4GiB 8GiB --svg time-vs-budget.svg

The baseline is the same command with `--budget none --checkpoint none`; `--no-baseline` omits it, for a model that
exceeds the machine's memory. Each round runs every budget once, and each budget is credited with its fastest round.
The losses of all runs must be equal. It needs only the standard library.
"""

import argparse
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 400, 70, 720, 50, 340
BUDGET_COLOR, BASELINE_COLOR = "#23946b", "#d9534f"


@dataclass
class Measurement:
    budget: str
    step_seconds: float
    startup_seconds: float
    resident_mib: float
    read_mib: float
    written_mib: float
    losses: list[float]


def parse_mib(size: str) -> float:
    match = re.fullmatch(r"([0-9.]+)([MG])iB", size)
    if not match:
        sys.exit(f"--budgets: expected a size in MiB or GiB, such as 384MiB, not '{size}'")
    return float(match[1]) * (1024 if match[2] == "G" else 1)


def evict_from_page_cache(directory: Path) -> None:
    for path in directory.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_budget(args: argparse.Namespace, budget: str, directory: Path) -> Measurement:
    log = directory / "log.jsonl"
    command = [args.program, "train", "--model", args.model, "--data", directory / "data.txt", "--log", log]
    command += ["--out", directory / "adapter", "--save", directory / "run", "--overwrite", "--held-out", "0"]
    command += ["--dtype", args.dtype, "--batch", "1", "--seq", str(args.tokens), "--steps", str(args.steps)]
    command += ["--budget", budget, *(["--checkpoint", "none"] if budget == "none" else [])]
    if args.cold:
        evict_from_page_cache(args.model)
    start, startup_seconds = time.monotonic(), math.nan
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            if re.match(r"Training \d", line):
                startup_seconds = time.monotonic() - start
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"cairn-lora failed with --budget {budget}")
    steps = [json.loads(line) for line in log.read_text().splitlines()]
    timed_steps = steps[1:] or steps  # The first step has no access trace to prefetch by.
    step_seconds, read_mib, written_mib = (
        statistics.median(step.get(key, 0) for step in timed_steps) for key in ("step_s", "read_mib", "written_mib")
    )
    losses = [step["loss"] for step in steps]
    return Measurement(budget, step_seconds, startup_seconds, usage.ru_maxrss / 1024, read_mib, written_mib, losses)


def draw_plot(title: str, points: list[Measurement], baseline: Measurement | None) -> str:
    """The budget axis is logarithmic. The baseline is drawn at its resident memory."""
    sizes = [parse_mib(point.budget) for point in points] + ([baseline.resident_mib] if baseline else [])
    min_exponent, max_exponent = math.floor(math.log2(min(sizes))), math.floor(math.log2(max(sizes))) + 1
    max_seconds = 1.2 * max(point.step_seconds for point in [*points, *filter(None, [baseline])])

    def to_x(mib: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * (math.log2(mib) - min_exponent) / (max_exponent - min_exponent))

    def to_y(seconds: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * seconds / max_seconds)

    def draw_text(x: int, y: int, text: str, anchor: str = "middle", color: str = "#333") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{text}</text>'

    def draw_point(mib: float, seconds: float, label: str, color: str) -> str:
        x, y = to_x(mib), to_y(seconds)
        return f'<circle cx="{x}" cy="{y}" r="4" fill="{color}"/>' + draw_text(x, y - 10, label, color=color)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        draw_text(LEFT, 25, title, "start"),
        draw_text((LEFT + RIGHT) // 2, HEIGHT - 12, "--budget"),
    ]
    power = 10 ** math.floor(math.log10(max_seconds / 6))
    tick = next(factor * power for factor in (1, 2, 5, 10) if 6 * factor * power >= max_seconds)
    for seconds in (index * tick for index in range(int(max_seconds / tick) + 1)):
        parts.append(f'<path d="M{LEFT} {to_y(seconds)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(draw_text(LEFT - 8, to_y(seconds) + 4, f"{seconds:g} s", "end"))
    for mib in (2**exponent for exponent in range(min_exponent, max_exponent + 1)):
        parts.append(draw_text(to_x(mib), BOTTOM + 20, f"{mib // 1024} GiB" if mib >= 1024 else f"{mib} MiB"))
    line = " ".join(f"{to_x(parse_mib(point.budget))},{to_y(point.step_seconds)}" for point in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{BUDGET_COLOR}" stroke-width="2"/>')
    for point in points:
        label = f"{point.step_seconds / baseline.step_seconds:.2f}x" if baseline else ""
        parts.append(draw_point(parse_mib(point.budget), point.step_seconds, label, BUDGET_COLOR))
    if baseline:
        parts.append(draw_point(baseline.resident_mib, baseline.step_seconds, "no budget", BASELINE_COLOR))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", help="path of cairn-lora")
    parser.add_argument("model", type=Path, help="a Hugging Face directory with a tokenizer")
    parser.add_argument("--budgets", nargs="+", required=True, metavar="SIZE")
    parser.add_argument("--svg", type=Path)
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--tokens", type=int, default=512, help="in one step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--cold", action="store_true", help="evict the weights from the page cache before each run")
    parser.add_argument("--no-baseline", action="store_true")
    args = parser.parse_args()

    budgets = sorted(args.budgets, key=parse_mib)
    best: dict[str, Measurement] = {}
    with tempfile.TemporaryDirectory(dir=".", prefix="budget-sweep-") as directory:
        # So many rows that the short last one is unlikely to be drawn.
        words = map(str, random.Random(0).choices(range(10**6), k=50 * args.tokens * args.steps))
        Path(directory, "data.txt").write_text(" ".join(words))
        for budget in (budgets if args.no_baseline else ["none", *budgets]) * args.rounds:
            result = measure_budget(args, budget, Path(directory))
            if any(result.losses != other.losses for other in best.values()):
                sys.exit(f"the losses with --budget {budget} differ from those of the earlier runs")
            best[budget] = min(best.get(budget, result), result, key=lambda run: run.step_seconds)
    baseline = best.get("none")
    for result in best.values():
        ratio = f" ({result.step_seconds / baseline.step_seconds:.2f}x)" if baseline else ""
        print(
            f"--budget {result.budget}: step {result.step_seconds:.2f} s{ratio}, "
            f"start-up {result.startup_seconds:.1f} s, resident {result.resident_mib:.0f} MiB, "
            f"a step reads {result.read_mib:.0f} MiB and writes {result.written_mib:.0f} MiB"
        )
    if args.svg:
        title = f"Time of one LoRA step: {args.model.resolve().name}, {args.dtype}, {args.tokens} tokens"
        args.svg.write_text(draw_plot(title, [best[budget] for budget in budgets], baseline), encoding="utf-8")


if __name__ == "__main__":
    main()
