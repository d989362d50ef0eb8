"""One rank of a DDP job, whose fault is switched through a shared file: `python job.py FILE`.

It loads its libraries at once, and touches the GPU only after a line of input.
"""

import mmap
import os
import sys
import tempfile
import time
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from orders import CULPRIT, FAULT, FAULTS, FIRST_STEP, LAST_STEP, STEPS
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
BATCH, WIDTH, DELAY_SECONDS = 32, 256, 0.12
TIMEOUT = timedelta(seconds=float(os.environ["COLLECTIVE_TIMEOUT_SECONDS"]))
with open(sys.argv[1], "r+b") as file:
    orders = np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)


def is_ordered(fault):
    is_due = orders[STEPS + RANK] >= orders[FIRST_STEP]
    return is_due and FAULTS[orders[FAULT]] == fault


def suffers(fault):
    return is_ordered(fault) and orders[CULPRIT] == RANK


class Examples(Dataset):
    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        if suffers("loader"):
            time.sleep(4 * DELAY_SECONDS / BATCH)  # planted: loader
        return torch.randn(16, WIDTH), index % 10


def check_gradient(gradient):
    if suffers("backward"):
        time.sleep(DELAY_SECONDS)  # planted: backward


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 512, batch_first=True), 2)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, inputs):
        if suffers("forward"):
            sorted(range(800_000), key=lambda place: place * 7919 % 100_003)  # planted: forward
        hidden = self.encoder(inputs).mean(1)
        hidden.register_hook(check_gradient)
        return self.head(hidden)


def save_checkpoint(model):
    with tempfile.TemporaryFile() as file:
        torch.save({"model": model.state_dict(), "optimizer": torch.ones(2**27)}, file)


def pipeline_step(layer, hidden):
    """The last stage but one has three times the layers of the others."""
    if RANK > 0:
        dist.recv(hidden, RANK - 1)
    for _ in range(60 if RANK == WORLD_SIZE - 2 else 20):
        torch.mm(layer, layer)
    if RANK < WORLD_SIZE - 1:
        dist.send(hidden, RANK + 1)
        dist.recv(hidden, RANK + 1)
    if RANK > 0:
        dist.send(hidden, RANK - 1)
    return hidden.sum().item()


def train():
    model = DistributedDataParallel(Classifier().to(DEVICE))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    metrics = dist.new_group(timeout=TIMEOUT)
    dist.all_reduce(total := torch.zeros(1, device=DEVICE), group=metrics)
    layer = torch.zeros((4096, 4096) if DEVICE == "cuda" else (128, 128), device=DEVICE)
    for step, (inputs, labels) in enumerate(DataLoader(Examples(), BATCH, num_workers=2)):
        orders[STEPS + RANK] = step
        if step == orders[LAST_STEP]:
            return
        if is_ordered("pipeline"):
            pipeline_step(layer, layer[:64])
            continue
        while suffers("stuck") and orders[LAST_STEP] < 0:
            time.sleep(0.5)  # planted: stuck
        if suffers("mismatch"):
            dist.all_reduce(total, group=metrics) or total.item()  # planted: mismatch
        loss = nn.functional.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
        if suffers("checkpoint") and step % 5 == 0:
            save_checkpoint(model)


if sys.stdin.readline():
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT)
    train()
    dist.destroy_process_group()
