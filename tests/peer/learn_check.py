"""Compares the mixture of experts and the U-Net of examples with twins written in PyTorch.

    python tests/peer/learn_check.py build/tests/test-docs

The test program supplies each model's weights, an input, and its outputs and gradients, all in f64.
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

Tensors = dict[str, Tensor]


def mixture_of_experts(weights: Tensors, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Routes as Mixtral does, expert by expert. The sizes are the defaults of Config in examples/moe.cpp."""

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, [32], weights[f"{name}.weight"], 1e-5)

    angles = torch.arange(tokens.shape[1])[:, None] * 10000 ** (-torch.arange(4).double() / 4)

    def turn(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    x, imbalances = weights["embedding.weight"][tokens], []
    for block in ("blocks.0", "blocks.1"):
        h = norm(f"{block}.attention_norm", x)
        q, k, v = (linear(f"{block}.attention.{c}_proj", h).unflatten(-1, (4, 8)).transpose(1, 2) for c in "qkv")
        heads = F.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True)
        x = x + linear(f"{block}.attention.o_proj", heads.transpose(1, 2).flatten(2))

        h = norm(f"{block}.mixture_norm", x).flatten(0, 1)
        probabilities = linear(f"{block}.mixture.router", h).softmax(-1)
        best, chosen = probabilities.topk(2)
        gates, mixed = best / best.sum(-1, keepdim=True), torch.zeros_like(h)
        for index in chosen.unique().tolist():
            rows, places = torch.where(chosen == index)
            expert = f"{block}.mixture.experts.{index}"
            answer = linear(f"{expert}.down", F.gelu(linear(f"{expert}.up", h[rows])))
            mixed = mixed.index_add(0, rows, answer * gates[rows, places, None])
        x = x + mixed.view_as(x)
        imbalances.append(8 * (F.one_hot(chosen, 8).double().mean((0, 1)) * probabilities.mean(0)).sum())
    logits = linear("head", norm("norm", x))
    return logits, F.cross_entropy(logits.mT, targets) + 0.1 * torch.stack(imbalances).mean()


def unet(weights: Tensors, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    def block(name: str, x: Tensor) -> Tensor:
        for i in (1, 2):
            x = F.conv2d(x, weights[f"{name}.conv{i}.weight"], padding=1)
            x = F.batch_norm(x, None, None, weights[f"{name}.norm{i}.weight"], weights[f"{name}.norm{i}.bias"], True)
            x = x.relu()
        return x

    def level(depth: int, x: Tensor) -> Tensor:
        x = block(f"down.{depth}", x)
        if f"up.{depth}.conv1.weight" not in weights:
            return x
        below = F.interpolate(level(depth + 1, F.max_pool2d(x, 2)), x.shape[2:], mode="bilinear")
        return block(f"up.{depth}", torch.cat([x, below], 1))

    logits = F.conv2d(level(0, images), weights["head.weight"], weights["head.bias"])
    return logits.permute(0, 2, 3, 1), F.cross_entropy(logits, targets)


def compare(path: Path, twin: Callable[[Tensors, Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    ours = load_file(path)
    weights = {name.removeprefix("weight/"): x.requires_grad_() for name, x in ours.items() if "weight/" in name}
    output, loss = twin(weights, ours.pop("input"), ours.pop("targets"))
    loss.backward()
    theirs = {"output": output, "loss": loss} | {f"grad/{n}": x.grad for n, x in weights.items() if x.grad is not None}
    ours = {name: x for name, x in ours.items() if "weight/" not in name}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)
    largest = max((ours[name] - x).abs().max().item() for name, x in theirs.items())
    print(f"{path.stem}: {len(theirs) - 2} of {len(weights)} weights have gradients; largest difference {largest:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path, help="the built test-docs")
    program = parser.parse_args().program.resolve()
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"CAIRN_EXPORT_MODELS": folder}
        subprocess.run([program, "--gtest_filter=*FiniteDifferences", "--gtest_brief=1"], env=environment, check=True)
        compare(Path(folder) / "moe", mixture_of_experts)
        compare(Path(folder) / "unet", unet)


if __name__ == "__main__":
    main()
