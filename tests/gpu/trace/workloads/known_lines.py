"""For each line of input, this runs GPU work from known lines. It answers with when each of them ran."""

import ctypes
import json
import sys
import threading
import time
from contextlib import contextmanager

import torch

_MARGIN_SECONDS = 0.002  # more than the GPU's clock is ever off by
stretches = []


@contextmanager
def known(label):
    """The next line is the only one that gives the GPU work, until all of that work is done."""
    line, start_ns = sys._getframe(2).f_lineno + 1, time.time_ns()
    time.sleep(_MARGIN_SECONDS)
    yield
    torch.cuda.synchronize()
    time.sleep(_MARGIN_SECONDS)
    stretches.append({"label": label, "line": line, "start_ns": start_ns, "end_ns": time.time_ns()})


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def capture(counter):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(50):
            counter.add_(1)
    return graph


def poll(event):
    """Each kind of query is made until it succeeds."""
    event.record()
    while not (event.query() and torch.cuda.current_stream().query()):
        pass


def on_another_thread(model, inputs):
    with known("forward on another thread"):
        loss = model(inputs).sum()
    with known("backward on another thread"):
        loss.backward()


def run(model, compiled, convolution, inputs, images, counter, pinned):
    driver, event = ctypes.CDLL("libcuda.so.1"), torch.cuda.Event()
    with known("eager"):
        [counter.add_(1) for _ in range(1000)]
    with known("matrix product"):
        inputs.half() @ inputs.half().T
    with known("convolution"):
        convolution(images)
    with known("copy"):
        pinned.cuda(non_blocking=True)
    with known("memset"):
        assert not driver.cuMemsetD8_v2(ctypes.c_size_t(counter.data_ptr()), 0, ctypes.c_size_t(4))
    with known("stream wait"):
        counter.item()
    with known("event wait"):
        counter.add_(1), event.record(), torch.cuda.Stream().wait_event(event), event.synchronize()
    with known("context wait"):
        counter.add_(1), torch.cuda.synchronize()
    with known("queries"):
        counter.add_(1), poll(event)
    with known("forward"):
        first, second, custom = model(inputs).sum(), model(inputs).sum(), Doubled.apply(model(inputs)).sum()
    with known("first backward"):
        first.backward()
    with known("second backward"):
        second.backward()
    with known("custom backward"):
        custom.backward()
    (thread := threading.Thread(target=on_another_thread, args=(model, inputs))).start()
    thread.join()
    with known("capture"):
        graph, _ = capture(counter), counter.zero_()
    with known("graph"):
        graph.replay()
    with known("compiled forward"):
        loss = compiled(inputs).sum()
    with known("compiled backward"):
        loss.backward()


def main():
    threading.Thread(target=threading.Event().wait, name="logger", daemon=True).start()
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 256)).cuda()
    things = {
        "model": model,
        "compiled": torch.compile(model),
        "convolution": torch.nn.Conv2d(16, 16, 3).cuda(),
        "inputs": torch.randn(64, 256, device="cuda"),
        "images": torch.randn(4, 16, 32, 32, device="cuda"),
        "counter": torch.zeros(1, device="cuda"),
        "pinned": torch.ones(1000).pin_memory(),
    }
    while True:
        stretches.clear()
        run(**things)
        print(json.dumps(stretches), flush=True)
        if not sys.stdin.readline():
            return


if __name__ == "__main__":
    main()
