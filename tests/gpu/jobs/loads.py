"""Sound loads that keep a GPU fully utilized: `python loads.py` runs the one that each line of input names.

It answers a line once that load is under way, and ends when its input closes.
"""

import select
import sys

import torch
from torch import nn


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True), 8).cuda()


def training():
    model, batch = encoder(), torch.randn(32, 512, 1024, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def replayed(step):
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda: step and graph.replay()  # the graph uses the tensors that the step holds


def inference():
    """One token at a time, from a CUDA graph, as servers decode."""
    model, token = encoder().half().eval().requires_grad_(False), torch.randn(1, 1, 1024).half().cuda()
    return replayed(lambda: model(token))


def memory():
    values = torch.zeros(2**28, device="cuda")
    return lambda: [values.add_(1) for _ in range(20)]


def compute():
    """Its numbers stay in the cache, so it has next to no memory traffic."""
    left, result = torch.randn(1024, 1024, device="cuda"), torch.empty(1024, 1024, device="cuda")
    return lambda: [torch.mm(left, left, out=result) for _ in range(200)]


def launches():
    values = torch.zeros(256, device="cuda")
    return lambda: [values.add_(1) for _ in range(2000)]


def graph():
    """Tiny kernels with no gaps between them: the sound load that looks most like a hang."""
    return replayed(launches())


def rest():
    return lambda: select.select([sys.stdin], [], [])


LOADS = {load.__name__: load for load in (training, inference, memory, compute, launches, graph, rest)}

if __name__ == "__main__":
    for line in sys.stdin:
        step = LOADS[line.strip()]()
        print("null", flush=True)
        while not select.select([sys.stdin], [], [], 0)[0]:
            step()
            torch.cuda.synchronize()
