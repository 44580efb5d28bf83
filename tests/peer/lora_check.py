#!/usr/bin/env python3
"""Checks cairn-lora, and the folders that Cairn saves, against transformers and PEFT on real models.

Needs torch, transformers and peft, and downloads the models (1.2 GB) into the Hugging Face cache.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import peft
import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "fixtures"))

from make_tokenizer_fixtures import load_reference  # noqa: E402

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
FIXTURES = Path(__file__).parent.parent / "fixtures/hub"
TEXT = (
    "A cairn is a heap of stones, raised by hand. Walkers add to it as they pass, so that the next can find the "
    "path in fog.\n\nOn Ben Macdui (1,309 m) there are dozens; a café in Braemar sells postcards of them for £1."
    "\n\n1. Take a map."  # SmolLM2's Digits step decides how the newlines before a digit are split.
)
PROMPT = "The best way to cross a mountain is"
PAIRS = [("What is a tarn?", " A small lake."), ("And a col?", " It is the lowest point between two peaks.")]
STEPS, LR, NEW_TOKENS, TOLERANCE = 20, 2e-4, 40, 1e-4
IGNORED = -100


class Checker:
    def __init__(self, programs: Path, work: Path) -> None:
        self.programs, self.work, self.failures = programs, work, 0
        (work / "text").write_text(TEXT)

    def run(self, program: str, *arguments: object) -> str:
        command = [str(word) for word in (self.programs / program, *arguments)]
        return subprocess.run(command, cwd=self.work, stdout=subprocess.PIPE, check=True).stdout.decode()

    def report(self, what: str, holds: bool, detail: str) -> None:
        self.failures += not holds
        print(f"  {'ok    ' if holds else 'FAILED'} {what}: {detail}", flush=True)

    def close(self, what: str, difference: float) -> None:
        self.report(what, difference <= TOLERANCE, f"differs by {difference:.1e}")

    def same_loss(self, what: str, model: Any, tokenizer: Any, *flags: object) -> None:
        ids = torch.tensor([tokenizer(TEXT, add_special_tokens=False).input_ids])
        with torch.no_grad():
            loss = model.eval()(input_ids=ids, labels=ids).loss.item()
        ours = json.loads(self.run("cairn-lora", "eval", *flags, "--data", "text", "--seq", 256).splitlines()[-1])
        self.close(what, abs(ours["loss"] - loss) + abs(ours["tokens"] - (ids.numel() - 1)))

    def same_text(self, what: str, model: Any, tokenizer: Any, *flags: object) -> None:
        if "--chat" in flags:
            messages = [{"role": "user", "content": PROMPT}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(PROMPT, return_tensors="pt")
        ids = model.eval().generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        new = ids[0, inputs["input_ids"].numel() :]
        theirs = tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        ours = self.run("cairn-lora", "generate", *flags, "--prompt", PROMPT, "--max-new-tokens", NEW_TOKENS)
        self.report(what, ours == theirs + "\n", f"{len(new)} tokens" if ours == theirs + "\n" else f"{ours, theirs}")


def load(name: object) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        str(name), dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


def without_dropout(folder: Path, copy: Path) -> Path:
    """Random masks cannot agree between the two programs."""
    copy.mkdir()
    for file in folder.iterdir():
        if file.name != "config.json":
            (copy / file.name).symlink_to(file)
    config = json.loads((folder / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {key: 0.0 for key in config if key.endswith("pdrop")}))
    return copy


def peft_losses(model: Any, tokenizer: Any) -> list[float]:
    """Every step takes all of PAIRS, padded, with a loss on the completions and their end tokens."""
    rows, labels = [], []
    for prompt, completion in PAIRS:
        start = len(tokenizer(prompt).input_ids)
        ids = tokenizer(prompt + completion).input_ids + [tokenizer.eos_token_id]
        rows.append(torch.tensor(ids))
        labels.append(torch.tensor([IGNORED] * start + ids[start:]))
    batch = {
        "input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
        "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0)
    losses = []
    for _ in range(STEPS):
        loss = model.train()(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def check_model(checker: Checker, name: str, folder: Path) -> None:
    work = checker.work / name.replace("/", "-")
    work.mkdir()
    model, tokenizer = load(name), load_reference(name)
    checker.same_loss("loss", model, tokenizer, "--model", name)
    checker.same_text("greedy text", model, tokenizer, "--model", name)
    if tokenizer.chat_template:
        checker.same_text("greedy answer", model, tokenizer, "--model", name, "--chat")

    base = without_dropout(folder, work / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(load(base), config)
    model.save_pretrained(str(work / "start"))
    theirs = peft_losses(model, tokenizer)
    model.save_pretrained(str(work / "theirs"))
    (work / "data.jsonl").write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in PAIRS))
    flags = ["--model", base, "--adapter", work / "start", "--data", work / "data.jsonl", "--out", work / "ours"]
    checker.run("cairn-lora", "train", *flags, "--steps", STEPS, "--lr", LR, "--held-out", 0, "--log", work / "log")
    ours = [json.loads(line)["loss"] for line in (work / "log").read_text().splitlines()]
    difference = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    checker.close(f"{STEPS} steps, from {theirs[0]:.3f} to {theirs[-1]:.3f}", difference)
    checker.same_loss("PEFT's adapter in Cairn", model, tokenizer, "--model", name, "--adapter", work / "theirs")

    flags = ["--model", name, "--adapter", work / "ours"]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(str(work / "ours"), dtype=torch.float32)
    checker.same_loss("Cairn's adapter in PEFT", model, tokenizer, *flags)
    checker.same_text("greedy text with it", model, tokenizer, *flags)
    checker.run("cairn-lora", "merge", *flags, "--out", work / "merged")
    for export in ("ours", "merged"):
        ids = transformers.AutoTokenizer.from_pretrained(work / export)(TEXT).input_ids
        checker.report(f"tokenizer in {export}", ids == tokenizer(TEXT).input_ids, f"{len(ids)} tokens")
    tokenizer = transformers.AutoTokenizer.from_pretrained(work / "merged")
    checker.same_loss("merged, in transformers", load(work / "merged"), tokenizer, *flags)


def check_saves(checker: Checker) -> None:
    print("Folders that Cairn saves, in transformers")
    for arch in ("gpt2", "llama"):
        checker.run(
            "cairn-gpt", "--arch", arch, "--layers", 2, "--width", 32, "--seq", 256, "--steps", 20, "--save", arch
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(checker.work / arch)
        ids = tokenizer(TEXT).input_ids
        checker.report("tokens are bytes", bytes(ids) == TEXT.encode() and tokenizer.decode(ids) == TEXT, arch)
        checker.same_loss(f"cairn-gpt --arch {arch}", load(checker.work / arch), tokenizer, "--model", arch)
    for folder in sorted(FIXTURES.resolve().iterdir()):
        out = checker.work / f"merged-{folder.name}"
        checker.run("cairn-lora", "merge", "--model", folder, "--adapter", folder / "adapter", "--out", out)
        ids = torch.arange(20)[None]
        theirs = peft.PeftModel.from_pretrained(load(folder), str(folder / "adapter"))(ids).logits
        checker.close(
            f"logits of the merged {folder.name} fixture", (load(out)(ids).logits - theirs).abs().max().item()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds cairn-lora and cairn-gpt")
    parser.add_argument("models", nargs="*", default=MODELS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as work:
        checker = Checker(args.programs.resolve(), Path(work))
        for name in args.models:
            print(name)
            patterns = ["*config.json", "model*.safetensors*", "tokenizer.json", "chat_template.jinja"]
            check_model(checker, name, Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns)))
        check_saves(checker)
    sys.exit(f"{checker.failures} checks failed" if checker.failures else 0)


if __name__ == "__main__":
    main()
