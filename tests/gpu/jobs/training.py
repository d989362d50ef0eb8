"""A PyTorch job that runs until its input closes, and answers each line with its steps and its clock.

`python training.py [train | launches | products | hold]`: a transformer, a loop of tiny kernels, products
that reach the power cap, or idle memory.
"""

import os
import sys
import threading
import time

import torch
from loads import training


def launches():
    values = torch.zeros(256, device="cuda")

    def step():
        for _ in range(500):
            values.add_(1)

    return step


def products():
    left = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return lambda: [left @ left for _ in range(20)]


def hold():
    held = torch.ones(2**30, device="cuda")
    return lambda: time.sleep(0.1) or held


def answer():
    for _ in sys.stdin:
        print(*progress, flush=True)
    os._exit(0)


step = {"train": training, "launches": launches, "products": products, "hold": hold}[
    sys.argv[1] if sys.argv[1:] else "train"
]()
progress = (0, time.monotonic())
while True:
    step()
    torch.cuda.synchronize()
    progress = (progress[0] + 1, time.monotonic())
    if progress[0] == 3:
        threading.Thread(target=answer, daemon=True).start()
