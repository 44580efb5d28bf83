#!/usr/bin/env python3
"""Has test-nn compare a real ResNet with transformers: its logits, and one step of training."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests" / "fixtures"))

from make_resnet_fixtures import write_expected  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50", help="a name on the hub")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    options = parser.parse_args()
    folder = huggingface_hub.snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
    model = transformers.ResNetForImageClassification.from_pretrained(folder)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as root:
        expected = Path(root) / "expected.safetensors"
        write_expected(model, torch.randn(2, model.config.num_channels, 224, 224), expected)
        environment = os.environ | {"CAIRN_RESNET": options.model, "CAIRN_RESNET_EXPECTED": str(expected)}
        command = [options.build / "tests" / "test-nn", "--gtest_filter=ResNet.MatchesTransformers"]
        return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
