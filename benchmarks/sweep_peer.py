"""PyTorch's side of sweep.py: reads cases as JSON, and prints the seconds that each takes."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn, optim

Case = dict[str, Any]


def helpers(directory: Path) -> dict[str, Any]:
    """The names that a row's Python code can use."""

    def gpt2_block(width: int, heads: int) -> nn.Module:
        from transformers.models.gpt2.modeling_gpt2 import GPT2Block, GPT2Config

        options = {"activation_function": "gelu_pytorch_tanh", "resid_pdrop": 0, "attn_pdrop": 0}
        return GPT2Block(GPT2Config(n_embd=width, n_head=heads, attn_implementation="sdpa", **options))

    def stack(width: int) -> nn.Module:
        model = nn.ModuleList(nn.Linear(width, width) for _ in range(8))
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        return model

    def stepped(model: nn.Module) -> optim.Optimizer:
        optimizer = optim.AdamW(model.parameters(), fused=True)
        optimizer.step()
        return optimizer

    def replace(write: Callable[[Path], None]) -> None:
        """Atomically and durably, as Cairn always saves."""
        write(directory / "new")
        for path in directory / "new", directory:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
            if path != directory:
                path.replace(directory / "save")

    def save_weights(model: nn.Module) -> None:
        replace(lambda path: save_file(model.state_dict(), path))

    def load_weights(model: nn.Module) -> None:
        model.load_state_dict(load_file(directory / "save"))

    def save_run(model: nn.Module, optimizer: optim.Optimizer) -> None:
        replace(lambda path: torch.save([model.state_dict(), optimizer.state_dict()], path))

    def load_run(model: nn.Module, optimizer: optim.Optimizer) -> None:
        for part, state in zip((model, optimizer), torch.load(directory / "save"), strict=True):
            part.load_state_dict(state)

    return locals() | {"torch": torch, "F": F, "nn": nn, "optim": optim, "sdpa": F.scaled_dot_product_attention}


def make_input(spec: Case, dtype: torch.dtype) -> Tensor:
    kind, shape, strides = spec["kind"], spec["shape"], spec["strides"]
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if kind == "mask":
        values = torch.rand(count) < 0.8
    elif kind == "pos":
        values = (torch.rand(count) + 0.5).to(dtype)
    elif kind in ("real", "fixed"):
        values = torch.randn(count).to(dtype)
    else:
        values = torch.randint(spec["bound"], (count,))
    return values.as_strided(shape, strides).requires_grad_(kind in ("real", "pos"))


def prepare(case: Case, names: dict[str, Any]) -> tuple[Callable[[], Any], Callable[[], None]]:
    """The forward pass alone, and both passes."""
    _, _, form, dtype_name, _ = case["name"].split("/")
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype_name]
    inputs = [make_input(spec, dtype) for spec in case["inputs"]]
    names = names | case["sizes"] | dict(zip("xyzu", inputs, strict=False))
    set_up, _, expression = case["torch"].rpartition("; ")
    exec(set_up, names)
    leaves = [x for x in inputs if x.requires_grad]
    if "m" in names:
        leaves += names["m"].to(dtype).parameters()
    forward = eval(f"lambda: {expression}", names)

    result, slope = forward(), None
    if "shape" in case:
        if list(result.shape) != case["shape"]:
            sys.exit(f"{case['name']}: not the same work: shapes {case['shape']} and {list(result.shape)}")
        if result.requires_grad:
            slope = torch.randn(() if form == "broadcast" else result.shape).to(result.dtype).expand(result.shape)

    def both() -> None:
        forward().backward(slope)
        for leaf in leaves:
            leaf.grad = None

    return forward, both


def seconds_per_call(action: Callable[[], Any], min_seconds: float) -> float:
    """As Google Benchmark measures: the mean over the first batch of calls that takes long enough."""
    count = 1
    while True:
        action()
        start = time.perf_counter()
        for _ in range(count):
            action()
        elapsed = time.perf_counter() - start
        if elapsed >= min_seconds:
            return elapsed / count
        count = max(count + 1, round(count * min(10, 1.4 * min_seconds / elapsed)))


def main() -> None:
    seconds, made = [], ""
    with tempfile.TemporaryDirectory() as directory:
        names = helpers(Path(directory))
        for case in json.load(sys.stdin):
            trial, _, passes = case["name"].rpartition("/")
            if trial != made:
                made, (forward, both) = trial, prepare(case, names)
            with torch.set_grad_enabled(passes == "both"):
                seconds.append(seconds_per_call(both if passes == "both" else forward, float(sys.argv[1])))
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
