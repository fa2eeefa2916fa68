"""Streams frames through a GRU one at a time, stock and frozen, and prints latencies."""

import argparse
import copy
import time

import torch
from torch import Tensor, nn

import opforge


def stream(model: nn.GRU, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the last state, and each frame's latency in microseconds."""
    state, latencies = torch.zeros(model.num_layers, 1, model.hidden_size), []
    for frame in frames:
        start = time.perf_counter()
        _, state = model(frame, state)
        latencies.append(1e6 * (time.perf_counter() - start))
    return state, torch.tensor(latencies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=5000)
    parser.add_argument("--width", type=int, default=256, help="DeepFilterNet's is 256")
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()

    torch.manual_seed(0)
    stock = nn.GRU(options.width, options.width, options.layers).eval()
    frozen = opforge.freeze(copy.deepcopy(stock))
    frames = torch.randn(options.frames, 1, 1, options.width)

    print(f"{'microseconds':14}{'p50':>9}{'p90':>9}{'p99':>9}{'max':>9}")
    states = []
    for name, model in ("stock", stock), ("frozen", frozen):
        with torch.inference_mode():
            stream(model, frames[:10])  # the first call compiles or loads the kernel
            state, latencies = stream(model, frames)
        states.append(state)
        quantiles = latencies.quantile(torch.tensor([0.5, 0.9, 0.99, 1.0]))
        print(f"{name:14}" + "".join(f"{each:9.1f}" for each in quantiles))
    print(f"largest difference in the last state: {(states[0] - states[1]).abs().max():.1e}")


if __name__ == "__main__":
    main()
