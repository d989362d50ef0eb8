"""`jobs.py NAME` repeats one step for ever and checks it. It answers each line of input with its state.

Jobs with the same file in GPU_TURNS start up side by side, then have the GPU one after the other.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import queue
import sys
import threading
import time
from collections import defaultdict
from importlib import import_module
from statistics import median


def training():
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)  # so that every step must give the same loss
    inputs, wanted = torch.randn(2, 32, 256, 512)
    inputs, wanted, losses = inputs.pin_memory(), wanted.cuda(), []

    def step():
        with torch.cuda.nvtx.range("forward"), torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.mse_loss(model(inputs.cuda(non_blocking=True)), wanted)
        with torch.cuda.nvtx.range("backward"):
            optimizer.zero_grad()
            loss.backward()
        with torch.cuda.nvtx.range("update"):
            optimizer.step()
        losses[1:] = [loss.item()]
        return abs(losses[0] - losses[-1]) < 1e-3

    return step


def tiny(captured=False):
    import torch

    counter = torch.zeros(1, device="cuda")

    def count():
        counter.zero_()
        for _ in range(200):
            counter.add_(1)

    count()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            count()

    def step():
        graph.replay() if captured else count()
        return counter.item() == 200

    return step


def matmul():
    import torch

    ones = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
    return lambda: all((ones @ ones)[0, 0].item() == 4096 for _ in range(10))


def jax_matmul():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    assert jax.default_backend() == "gpu"
    ones = jax.numpy.ones((512, 512))
    mean = jax.jit(lambda x: (jax.numpy.tanh(x @ x) @ x).mean())
    return lambda: float(mean(ones)) == 512


def compiled():
    """torch.compile with CUDA graphs. The backward pass replays its graph from a second thread."""
    import torch

    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(256, 256), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).cuda()
    return _steady(model, torch.compile(model, mode="reduce-overhead"), warm_up=3)


def ddp():
    """One rank of RANK and WORLD_SIZE."""
    import torch

    distributed = _join_nccl()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 256)).cuda()
    train = _steady(model, torch.nn.parallel.DistributedDataParallel(model), warm_up=2)

    def step():
        distributed.all_reduce(ones := torch.ones(1, device="cuda"))
        return train() and ones.item() == distributed.get_world_size()

    return step


def tiny_with_nccl():
    import torch

    distributed, count, ones = _join_nccl(), tiny(), torch.ones(1, device="cuda")
    return lambda: distributed.all_reduce(ones) or count()


def _join_nccl():
    """Ranks that name different hosts may share a GPU, and then talk through loopback sockets."""
    from torch import distributed

    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_DEBUG="")
    store = distributed.FileStore(os.environ["STORE"], ranks) if ranks > 1 else distributed.HashStore()
    distributed.init_process_group("nccl", store=store, rank=rank, world_size=ranks)
    return distributed


def _steady(model, forward, warm_up):
    """A step of training that changes no weight, and so must always give the same gradient."""
    import torch

    inputs = torch.randn(64, 256, device="cuda")

    def gradient():
        model.zero_grad()
        forward(inputs).square().mean().backward()
        return model[0].weight.grad.norm().item()

    wanted = [gradient() for _ in range(warm_up)][-1]
    return lambda: abs(gradient() / wanted - 1) < 1e-3


def cuda12():
    """The runtime and the CUPTI of CUDA 12, as a PyTorch built for it would load."""
    runtime = ctypes.CDLL(os.environ["CUDART_12"])
    ctypes.CDLL(os.environ["CUPTI_12"])
    driver = ctypes.CDLL("libcuda.so.1")
    ptx = b""".version 7.0 .target sm_70 .address_size 64 .visible .entry increment(.param .u64 counter) {
        .reg .u64 address; ld.param.u64 address, [counter]; red.global.add.u32 [address], 1; ret; }"""
    counter, module, kernel, found = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
    assert not runtime.cudaMalloc(ctypes.byref(counter), 4)
    assert not driver.cuModuleLoadData(ctypes.byref(module), ptx)
    assert not driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"increment")
    arguments = ctypes.pointer(ctypes.pointer(counter))

    def step():
        runtime.cudaMemset(counter, 0, 4)
        for _ in range(200):
            driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
        return not runtime.cudaMemcpy(ctypes.byref(found), counter, 4, 2) and found.value == 200

    return step


JOBS = {
    "training": training,
    "tiny": tiny,
    "graph": lambda: tiny(captured=True),
    "matmul": matmul,
    "jax": jax_matmul,
    "cuda12": cuda12,
    "compiled": compiled,
    "ddp": ddp,
    "tiny-nccl": tiny_with_nccl,
}


class Job:
    """Each method but `step` is a command."""

    def __init__(self, step):
        self._step = step
        self.state = {"steps": 0, "wrong": 0, "longest_seconds": 0}

    def step(self):
        start = time.monotonic()
        self.state["wrong"] += not self._step()
        self.state["steps"] += 1
        self.state["longest_seconds"] = max(self.state["longest_seconds"], time.monotonic() - start)

    def check(self):
        self.step()

    def forget(self):
        self.state["longest_seconds"] = 0

    def speed(self, seconds):
        start, before = time.monotonic(), self.state["steps"]
        while time.monotonic() < start + float(seconds):
            self.step()
        self.state["steps_per_second"] = (self.state["steps"] - before) / (time.monotonic() - start)

    def profile(self):
        import torch

        self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        with contextlib.suppress(RuntimeError):
            self.profiler.start()

    def unprofile(self):
        with contextlib.suppress(RuntimeError):
            self.profiler.stop()

    def profiled(self):
        kernels = defaultdict(list)
        for event in self.profiler.events():
            if event.device_type.name == "CUDA":
                kernels[event.name].append(event.time_range.elapsed_us() * 1e3)
        self.state["median_ns"] = {name: median(times) for name, times in kernels.items()}

    def call(self, library, function):
        assert not getattr(ctypes.CDLL(library), function)()


def wait_for_turn(path):
    import_module("torch._dynamo")  # optimizers and the profiler would, and it takes seconds
    fcntl.flock(os.open(path, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)


def main():
    if path := os.environ.get("GPU_TURNS"):
        wait_for_turn(path)
    job, commands = Job(JOBS[sys.argv[1]]()), queue.SimpleQueue()
    job.step()
    job.state["longest_seconds"] = 0

    def listen():
        for line in ["check", *sys.argv[2:]]:
            commands.put(line)
        for line in sys.stdin:
            commands.put(line)
        commands.put("exit")

    threading.Thread(target=listen, daemon=True).start()
    while True:
        while commands.empty():
            job.step()
        command, *arguments = commands.get().split()
        if command == "exit":
            return
        getattr(job, command)(*arguments)
        print(json.dumps(job.state), flush=True)


if __name__ == "__main__":
    main()
