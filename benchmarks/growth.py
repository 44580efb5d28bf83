#!/usr/bin/env python3
"""Runs workloads at other batch sizes and lengths, up to ten times the baseline, and compares growth with arithmetic.

    growth.py build/bin/cairn-bench gpt2 long --dtype bf16

Options that it does not know go to cairn-bench. Work, time and memory are also given as multiples of the baseline
run's. Time keeps up if its multiple is no more than that of the work, which is when GFLOP/s do not fall.
"""

import argparse

from compare import measure

SETTINGS = {
    "gpt2": [(2, 512), (1, 97), (3, 333), (1, 1024), (20, 512)],
    "long": [(1, 4096), (7, 131), (2, 3001), (10, 4096), (1, 40960)],
    "lora": [(1, 1024), (1, 77), (3, 500), (10, 1024), (1, 10240)],
    "resnet": [(16, 224), (3, 224), (33, 97), (160, 224), (16, 708)],
    "gan": [(32, 32), (5, 32), (75, 32), (320, 32)],
    "mlp": [(32, 64), (5, 37), (320, 64), (32, 640), (3200, 64)],
}
"""Pairs of --batch and --size, the baseline one first."""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("bench", help="path of cairn-bench")
    parser.add_argument("workloads", nargs="+", choices=SETTINGS)
    args, options = parser.parse_known_args()
    print(f"{'':8}{'batch':>6}{'size':>7}{'seconds':>10}{'MiB':>8}{'GFLOP/s':>9}{'work':>8}{'time':>8}{'memory':>8}")
    for workload in args.workloads:
        baseline = None
        for batch, size in SETTINGS[workload]:
            command = [args.bench, workload, "--batch", str(batch), "--size", str(size), *options]
            run = measure(command, {})
            baseline = baseline or run
            growth = "".join(f"{run[key] / baseline[key]:8.2f}" for key in ("gflop", "step_s", "peak_mib"))
            figures = f"{run['step_s']:10.4g}{run['peak_mib']:8.0f}{run['gflop'] / run['step_s']:9.0f}"
            print(f"{workload:8}{batch:6}{size:7}{figures}{growth}", flush=True)


if __name__ == "__main__":
    main()
