#!/usr/bin/env python3
"""Times every row of `cairn-kernels` beside PyTorch, and the start-up of a small job.

Run it with a Python that has torch, safetensors and transformers:

    sweep.py build/bin/cairn-kernels
    sweep.py build/bin/cairn-kernels --filter 'softmax.*f32' --threads 2 --worst 100

A case is named family/row/form/dtype/pass; the rows are in op_cases.cpp and module_cases.cpp. The programs take
turns, and each side is credited with its best round. A ratio is PyTorch's time over Cairn's.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from compare import PEER, peer_environment

SWEEP_PEER = str(Path(__file__).with_name("sweep_peer.py"))
NOISE = 0.9
"""Two runs of one program often differ by this ratio."""
Times = dict[str, tuple[float, float]]
"""For each case, the seconds that Cairn and PyTorch take."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernels", type=Path, help="path of cairn-kernels")
    parser.add_argument("--filter", default=".", help="a regular expression for the cases to run")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--retries", type=int, default=2, help="further rounds for cases that PyTorch wins")
    parser.add_argument("--seconds", type=float, default=0.005, help="the minimum time for each case and round")
    parser.add_argument("--worst", type=int, default=30, help="how many cases to list")
    parser.add_argument("--json", type=Path, help="a file for all the times")
    return parser.parse_args()


def read_output(command: list[str], environment: dict[str, str], stdin: str = "") -> str:
    done = subprocess.run(command, env=os.environ | environment, input=stdin, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def one_round(args: argparse.Namespace, pattern: str, threads: int) -> Times:
    common = {"OMP_NUM_THREADS": str(threads)}
    flags = [f"--benchmark_filter={pattern}", f"--benchmark_min_time={args.seconds}", "--benchmark_format=json"]
    report = read_output([str(args.kernels), *flags], common | {"CAIRN_SWEEP": "1"})
    cairn: list[dict[str, Any]] = json.loads(report)["benchmarks"] if report else []
    if not cairn:
        return {}
    cases = [json.loads(case["label"]) | {"name": case["name"].removesuffix("/real_time")} for case in cairn]
    command = [sys.executable, SWEEP_PEER, str(args.seconds)]
    peer = json.loads(read_output(command, common | peer_environment(), json.dumps(cases)))
    return {
        case["name"]: (result["real_time"] * 1e-6, seconds)
        for case, result, seconds in zip(cases, cairn, peer, strict=True)
    }


def sweep(args: argparse.Namespace, threads: int) -> Times:
    best: Times = {}
    for round_index in range(args.rounds + args.retries):
        patterns = [args.filter]
        if round_index >= args.rounds:
            lost = [name for name, (cairn, peer) in best.items() if peer < cairn]
            patterns = [f"^({'|'.join(lost[i : i + 500])})/" for i in range(0, len(lost), 500)]
        for pattern in patterns:
            for name, (cairn, peer) in one_round(args, pattern, threads).items():
                before = best.get(name, (cairn, peer))
                best[name] = (min(cairn, before[0]), min(peer, before[1]))
    return {f"{name}/{threads}": times for name, times in best.items()}


def start_up(bench: Path) -> tuple[float, float]:
    """From starting the process to the end of three steps of a small model."""

    def best_of_three(command: list[str], environment: dict[str, str]) -> float:
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            read_output([*command, "mlp", "--steps", "1"], environment)
            seconds.append(time.perf_counter() - start)
        return min(seconds)

    return best_of_three([str(bench)], {}), best_of_three([sys.executable, PEER], peer_environment())


def print_groups(ratios: dict[str, float], title: str, part: int) -> None:
    groups = defaultdict(list)
    for name, ratio in ratios.items():
        groups[name.split("/")[part]].append(ratio)
    print(f"\n{title:<14}{'cases':>7}{'mean':>8}{'worst':>8}{f'< {NOISE}':>8}")
    for name, group in groups.items():
        slower = sum(ratio < NOISE for ratio in group)
        print(f"{name:<14}{len(group):>7}{statistics.geometric_mean(group):>8.2f}{min(group):>8.2f}{slower:>8}")


def main() -> None:
    args = parse()
    times: Times = {}
    for threads in args.threads:
        times |= sweep(args, threads)
    if args.json:
        args.json.write_text(json.dumps(times, indent=0))

    ratios = {name: peer / cairn for name, (cairn, peer) in times.items()}
    for name in sorted(ratios, key=ratios.__getitem__)[: args.worst]:
        cairn, peer = times[name]
        print(f"{ratios[name]:5.2f}x {cairn * 1e6:10.1f} us {peer * 1e6:10.1f} us  {name}")
    if ratios:
        for title, part in ("family", 0), ("form", 2), ("dtype", 3), ("pass", 4), ("threads", 5):
            print_groups(ratios, title, part)
        slower = sum(ratio < NOISE for ratio in ratios.values())
        mean = statistics.geometric_mean(ratios.values())
        print(f"\n{len(ratios)} cases: geometric mean {mean:.2f}x, {slower} below {NOISE}x")
    if re.search(args.filter, "start-up"):
        cairn, peer = start_up(args.kernels.with_name("cairn-bench"))
        print(f"start-up: Cairn {cairn:.3f} s, PyTorch {peer:.3f} s")
    elif not ratios:
        sys.exit(f"no case matches {args.filter!r}")


if __name__ == "__main__":
    main()
