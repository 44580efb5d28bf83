#!/usr/bin/env python3
"""Compares Cairn's tokenizer with that of transformers, on real tokenizers and on the tiny ones of the fixtures.

It writes what transformers makes of random texts, ids and chats, and of every character, and has test-text check
them. It then loads Cairn's exports with AutoTokenizer. With --time it instead times `cairn-lora tokenize` against
transformers, each on one thread.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers
import transformers

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests" / "fixtures"))

import make_tokenizer_fixtures as fixtures  # noqa: E402

MODELS = ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
FILES.append("chat_template.jinja")
# Unicode has assigned nothing in planes 4 to 13, and planes 15 and 16 are private, so those are sampled.
CODES = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200), *range(0x34000, 0x110000, 251)]


def download(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    folder = Path(huggingface_hub.hf_hub_download(model, "tokenizer.json")).parent
    transformers.AutoTokenizer.from_pretrained(model)  # It fetches the other files.
    return folder


def random_cases(tokenizer: Any, count: int) -> list[fixtures.Json]:
    draw = random.Random(1)
    characters = sorted(set("".join(fixtures.TEXTS)))
    words = [*fixtures.CORPUS.split(), "'s", "'LL", "'Re", "'d", "123", "<é>", "<e\u0301>"]
    pools = [characters, words, [" ", " ", "  ", "\n", "\t", "\r\n"], list(tokenizer.get_added_vocab())[:20]]

    def text(pieces: int = 20) -> str:
        chosen = (draw.choice(draw.choice(pools)) * draw.choice([1, 1, 1, 2, 5]) for _ in range(draw.randrange(pieces)))
        return "".join(piece if draw.random() < 0.95 else chr(draw.choice(CODES)) for piece in chosen)

    texts = [text() for _ in range(count)]
    # Long words take another path through BPE.
    texts += ["".join(draw.choices(pool, k=3000)) for pool in ("a", " ", "ab", "aeth", "01", " \n", "ast one", words)]
    texts.append((ROOT / "README.md").read_text(encoding="utf-8"))
    cases = [{"text": one} | fixtures.decode_case(tokenizer, tokenizer.encode(one)) for one in texts]
    for _ in range(count // 4):
        ids = draw.choices(range(draw.choice([300, len(tokenizer) + 2])), k=draw.randrange(8))
        cases.append(fixtures.decode_case(tokenizer, ids))
    if tokenizer.chat_template not in (None, fixtures.ZEPHYR_TEMPLATE):
        for _ in range(count // 10):
            roles = draw.choices(["system", "user", "assistant", "tool"], k=draw.randrange(1, 6))
            cases.append(fixtures.chat_case(tokenizer, [(role, text(6)) for role in roles], draw.random() < 0.5))
    return cases


def write_character_cases(root: Path) -> None:
    """Tokenizers whose ids show the class of each character, since it merges only with one of its own kind."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [[kind, byte] for kind in "a1!" for byte in alphabet if byte not in "a1!"]
    tokens = [*alphabet, *("".join(pair) for pair in merges)]
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}
    probes: dict[str, tuple[fixtures.Json, Callable[[str], str]]] = {
        "classes": ({"pre_tokenizer": fixtures.BYTES}, lambda c: f"a{c}1{c}!{c}"),
        "digits": (
            {
                "pre_tokenizer": fixtures.sequence(
                    "pretokenizers",
                    {"type": "Digits", "individual_digits": False},
                    fixtures.BYTES | {"use_regex": False},
                )
            },
            lambda c: f"a{c}",
        ),
        "edges": ({"pre_tokenizer": fixtures.BYTES}, lambda c: f"<right>{c}word!"),
        "nfc": (
            {"normalizer": {"type": "NFC"}, "pre_tokenizer": fixtures.BYTES | {"use_regex": False}},
            lambda c: f"a\u0345{c}\u0334 {c}\u0307 {unicodedata.normalize('NFD', c)}",
        ),
    }
    for name, (steps, spell) in probes.items():
        config = {"tokenizer_class": "PreTrainedTokenizerFast"}
        fixtures.write(root / name, model, fixtures.FLAGGED, config, decoder=fixtures.BYTES, **steps)
        tokenizer = transformers.AutoTokenizer.from_pretrained(root / name)
        texts = ["".join(spell(chr(code)) for code in CODES[at : at + 64]) for at in range(0, len(CODES), 64)]
        fixtures.write_cases(root / name, tokenizer, [{"text": text, "ids": tokenizer.encode(text)} for text in texts])


def count_export_mismatches(source: Path, export: Path) -> int:
    """The cases of `source` for which AutoTokenizer gives other ids from `export`."""
    if (source / "config.json").exists():
        shutil.copy(source / "config.json", export)  # Its model_type takes part in the choice of the class.
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    facts, *cases = map(json.loads, (source / "expected.jsonl").read_bytes().splitlines())
    mismatch_count = int(facts != {"size": len(tokenizer), "eos": tokenizer.eos_token_id})
    for case in cases:
        if "text" in case:
            mismatch_count += tokenizer.encode(case["text"]) != case["ids"]
        elif "messages" in case:
            chat = [(message["role"], message["content"]) for message in case["messages"]]
            mismatch_count += fixtures.chat_case(tokenizer, chat, case["prompt"]) != case
    print(f"export of {source.name}: {mismatch_count} of {len(cases)} cases differ in AutoTokenizer")
    return mismatch_count


def compare(build: Path, models: list[str], count: int, root: Path) -> int:
    fixtures.write_tokenizers(root)
    for model in models:
        source, copy = download(model), root / f"real_{Path(model).name}"
        copy.mkdir()
        for name in FILES:
            if (source / name).exists():
                shutil.copy(source / name, copy)
    for folder in sorted(root.iterdir()):
        tokenizer = fixtures.load_reference(folder)
        fixtures.write_cases(folder, tokenizer, fixtures.usual_cases(tokenizer) + random_cases(tokenizer, count))
    write_character_cases(root)
    command = [str(build / "tests" / "test-text"), "--gtest_filter=Tokenizer.AgreesWith*:Tokenizer.AnExport*"]
    with tempfile.TemporaryDirectory() as exports:
        environment = os.environ | {"CAIRN_TOKENIZERS": str(root), "CAIRN_TOKENIZER_EXPORTS": exports}
        status = subprocess.run(command, env=environment, check=False).returncode
        mismatch_count = sum(count_export_mismatches(root / path.name, path) for path in Path(exports).iterdir())
    return status or int(mismatch_count > 0)


def fastest(action: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def time_both(build: Path, models: list[str], root: Path) -> int:
    """Cairn's times are those of a whole process; those of transformers leave out Python's start and imports."""
    prose = "".join(path.read_text(encoding="utf-8") for path in sorted((ROOT / "docs").glob("*.md")))
    texts = {"load": "Hello", "prose": prose * (2_000_000 // len(prose)), "one letter": "a" * 2_000_000}
    for model in models:
        folder = download(model)
        for name, text in texts.items():
            (root / "text").write_text(text, encoding="utf-8")
            command = [build / "bin" / "cairn-lora", "tokenize", "--model", folder, "--data", root / "text"]
            ours = fastest(partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True))
            theirs = fastest(
                partial(lambda f, t: transformers.AutoTokenizer.from_pretrained(f).encode(t), folder, text)
            )
            print(f"{model}, {name} ({len(text):,} characters): Cairn {ours:.3f} s, transformers {theirs:.3f} s")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names or folders")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--count", type=int, default=2000, help="random texts for each tokenizer")
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as root:
        if options.time:
            return time_both(options.build, options.models, Path(root))
        return compare(options.build, options.models, options.count, Path(root))


if __name__ == "__main__":
    sys.exit(main())
