#!/usr/bin/env python3
"""Times loading and greedy generation in cairn-lora and in transformers, on models that are downloaded already.

    pretrained.py build/bin/cairn-lora openai-community/gpt2 --dtype bf16 --threads 1

Loading ends with the first token, since transformers maps its files and reads them on first use. It includes the
tokenizer and Cairn's start-up, but not Python's imports. Each side is credited with its best round.
"""

import argparse
import os
import subprocess
import time

import torch
import transformers

PROMPT = "1, 2, 3, 4, 5, 6, 7, 8,"  # No model ends this early.


def time_cairn(args: argparse.Namespace, name: str, tokens: int) -> float:
    command = [args.program, "generate", "--model", name, "--dtype", args.dtype, "--prompt", PROMPT]
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads)}
    start = time.perf_counter()
    subprocess.run([*command, "--max-new-tokens", str(tokens)], env=environment, stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - start


def time_transformers(args: argparse.Namespace, name: str, tokens: int) -> float:
    start = time.perf_counter()
    dtype = torch.bfloat16 if args.dtype == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, local_files_only=True)
    inputs = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)(PROMPT, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    seconds = time.perf_counter() - start
    assert ids.numel() == inputs["input_ids"].numel() + tokens, "the model ended early"
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", help="path of cairn-lora")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in args.models:
        for side, label in ((time_cairn, "Cairn"), (time_transformers, "transformers")):
            load, total = (min(side(args, name, count) for _ in range(args.rounds)) for count in (1, 1 + args.tokens))
            print(f"{name}, {label}: loads in {load:.2f} s, then {args.tokens / (total - load):.0f} tokens/s")


if __name__ == "__main__":
    main()
