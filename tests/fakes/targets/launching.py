"""Jobs for python_cuda.py, which any Python from 3.9 can run. A kernel's name says which line must get it."""

# ruff: noqa: F821

import ctypes
import os
import random
import struct
import sys
import threading
import time


def _name_of(code):
    return getattr(code, "co_qualname", code.co_name)


def here(label="line"):
    """The whole stack of the caller, as Python itself gives it."""
    frame, stack = sys._getframe(1), []
    while frame:
        stack.append(f"{frame.f_code.co_filename}:{_name_of(frame.f_code)}:{frame.f_lineno}")
        frame = frame.f_back
    return kernel(f"{label} " + " ".join(reversed(stack[:256])))


def every_call():
    cuda.fake_launch(here())
    cuda.fake_launch_per_thread(here())
    cuda.fake_launch_extended(here())
    cuda.fake_launch_cooperative(here())
    cuda.fake_launch_captured()
    cuda.fake_launch_graph()  # graph
    cuda.fake_copy(1)  # copy
    cuda.fake_copy_back(2)  # blocking copy
    cuda.fake_memset(3)  # memset
    cuda.cuCtxSynchronize()  # context
    cuda.fake_wait_for_stream()  # stream
    cuda.fake_wait_for_event()  # event
    cuda.fake_poll()


class Layer:
    def __init__(self):
        cuda.fake_launch(here())

    def __call__(self):
        cuda.fake_launch(here())


def batches():
    cuda.fake_launch(here())
    yield
    yield from (cuda.fake_launch(here()) for _ in range(2))


async def serve():
    cuda.fake_launch(here())


async def request():
    await serve()


def recurse(depth):
    return recurse(depth - 1) if depth else cuda.fake_launch(here())


def every_shape():
    """Returns how many launches it made."""
    for _ in range(100):  # often enough for the interpreter to specialise the calls
        Layer()()
    list(batches())
    next(request().__await__(), None)
    sys.setrecursionlimit(10_000)
    recurse(3000)
    threads = [threading.Thread(target=lambda: [recurse(n) for n in range(5)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for file, function in ("café.py", "größe"), ("训练.py", "步骤"), ("🚀.py", "f"):
        exec(compile(f"def {function}():\n  cuda.fake_launch(here())\n{function}()", file, "exec"))
    far = "for _ in range(2):\n" + "  x = 1\n" * 700 + "\n" * 300 + "  cuda.fake_launch(here())"
    exec(compile(far, "far.py", "exec"))
    return 200 + 3 + 1 + 1 + 20 + 3 + 2


def random_programs():
    """Their line tables have every form of entry: steps back, long steps, wide columns and no line at all."""
    chance, launch = random.Random(17), "cuda.fake_launch(here())"
    forms = [
        "{}",
        "x = 1; " * 40 + "{}",
        "for _ in [0]:\n  x = [x,\n\n x]\n  {}",
        "try:\n  1 / 0\nexcept ZeroDivisionError as error:\n  {}",
        "try:\n  x = 2\nfinally:\n  {}",
        "with threading.Lock():\n  {}",
        "x = (1 if\n" + "\n" * 200 + "{} else 2)",
        "[{}\n for _ in\n [0]]",
    ]
    for _ in range(10):
        parts = [
            chance.choice(forms).format(launch) + "\n" * chance.choice([1, 2, 3, 150]) for _ in range(20)
        ]
        exec("".join(["x = 0\n", *parts]), dict(globals()))
    return 200


def short_lived_code():
    """Each code object is freed before the next is made, and so are its names and its table."""
    for number in range(100):
        exec(compile("cuda.fake_launch(here())", f"generated{number:03}.py", "exec"))
    for number in range(100):
        exec("0\n" + "\n" * (number % 5 + 3) + "cuda.fake_launch(here())")
    return 200


def ever_new_stacks(count):
    for number in range(count):
        exec(compile("cuda.fake_launch(kernel('new'))", f"{number}.py", "exec"))


def in_sub_interpreters(fakes):
    import _testcapi

    for number in range(3):
        call = f"import ctypes; ctypes.CDLL('{fakes}/libcuda.so.1').fake_launch(ctypes.c_void_p({{}}))"
        name = ctypes.cast(kernel(f"sub {number}"), ctypes.c_void_p).value
        _testcapi.run_in_subinterp(f"exec(compile({call.format(name)!r}, 'sub{number}.py', 'exec'))")


def _word(address):
    return ctypes.c_size_t.from_address(address).value


def _place_of(value, start, size=256):
    return next(place for place in range(start, start + size, 8) if _word(place) & ~3 == value)


def _running(frame):
    """From 3.11 a frame object only points to what the interpreter runs."""
    return _word(id(frame) + object.__basicsize__ + 8) if sys.version_info >= (3, 11) else id(frame)


def bad_pointers():
    """Returns how many launches it made with one. The launches before and after each are sound."""
    libc, code, frame = ctypes.CDLL(None), sys._getframe().f_code, _running(sys._getframe())
    libc.mmap.restype = ctypes.c_size_t
    closed = libc.mmap(None, 8192, 0, 0x22, -1, 0)
    libc.mprotect(ctypes.c_size_t(closed), 4096, 1)
    table = code.co_linetable
    pointers = [_place_of(_running(sys._getframe(1)), frame, 96), _place_of(id(code), frame)]
    pointers += [_place_of(id(field), id(code)) for field in (code.co_filename, table)]
    pointers.append(pointers[-1] - 8)  # the name, which is the qualified one from 3.11
    values = [8, closed + 4096, closed + 4088, 0x4141414141414141, 2**64 - 8, id(libc)]
    cases = [(place, value) for place in pointers for value in values]
    cases += [(pointers[0], frame), (id(table) + object.__basicsize__, 2**40)]
    for place, value in cases:
        cuda.fake_launch_corrupted(kernel("bad"), ctypes.c_size_t(place), ctypes.c_size_t(value))
    cuda.fake_launch(here())
    return len(cases)


def _engine_run_backward(name, hook=None, corruption=()):
    if corruption:
        return torch.fake_backward_corrupted(kernel(name), *map(ctypes.c_size_t, corruption))
    return torch.fake_backward(here(name), hook and ctypes.CFUNCTYPE(None)(hook))


def vanishing_waiter():
    """The waiter's frames are unmapped under the pass, as when it has returned with an error and ended."""
    libc, frame, caller = ctypes.CDLL(None), _running(sys._getframe()), _running(sys._getframe(1))
    libc.mmap.restype = ctypes.c_size_t
    page = libc.mmap(None, 4096, 3, 0x22, -1, 0)
    ctypes.memmove(page, caller, 104)
    for name, protection in ("mapped", 1), ("unmapped", 0):
        libc.mprotect(ctypes.c_size_t(page), 4096, protection)
        _engine_run_backward(name, corruption=(_place_of(caller, frame, 96), page))


def passes_from_short_lived_code():
    for number in range(30):
        exec(compile("_engine_run_backward('line')", f"größe{number:03}.py" * 2, "exec"))
        exec("0\n" + "\n" * (number % 5 + 3) + "_engine_run_backward('line')")
    return 60


def forbid(number):
    """A seccomp filter on this thread alone kills the process for that system call."""
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x80000000), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in rules))
    libc = ctypes.CDLL(None)
    assert not libc.prctl(38, *map(ctypes.c_long, (1, 0, 0, 0)))
    assert not libc.prctl(22, ctypes.c_long(2), struct.pack("HP", len(rules), ctypes.addressof(code)))


def custom_backward():
    cuda.fake_launch(here("custom"))


def _beside(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    return threads


def backward_passes():
    """Other threads sleep and launch meanwhile."""
    done = threading.Event()

    def pin_memory():
        while not done.wait(0.001):
            cuda.fake_launch(here())

    threads = _beside(done.wait, pin_memory)
    for _ in range(50):
        _engine_run_backward("line")
        _engine_run_backward("line")
    _beside(lambda: _engine_run_backward("line"))[0].join()
    _engine_run_backward("outer", custom_backward)
    done.set()
    for thread in threads:
        thread.join()


def unknown_waiters():
    torch.fake_backward(kernel("no waiter"), None)
    _engine_run_backward("line", lambda: cuda.fake_launch_on_new_thread(kernel("another library")))
    torch.fake_pause_autograd(True)
    threads = []
    for name in "first", "second":
        threads += _beside(lambda name=name: _engine_run_backward(name))
        while torch.fake_waiting_passes() < len(threads):
            time.sleep(0.001)
    torch.fake_pause_autograd(False)
    for thread in threads:
        thread.join()


def fork():
    if not (child := os.fork()):
        cuda.fake_launch(kernel("child"))
        os._exit(0)
    cuda.fake_launch(here())
    return os.waitpid(child, 0)[1]


def launch_until_the_end(threads):
    def launch():
        name = kernel("daemon")
        while True:
            cuda.fake_launch(name)
            time.sleep(0.0001)

    for _ in range(threads):
        threading.Thread(target=launch, daemon=True).start()


def stall():
    """The GPU is idle before each of these kernels."""
    for _ in range(20):
        cuda.fake_launch(kernel("early"))
        time.sleep(0.01)
        cuda.fake_launch(kernel("late"))  # planted


def in_greenlets():
    from greenlet import getcurrent, greenlet

    def task():
        cuda.fake_launch(here())
        getcurrent().parent.switch()
        recurse(3)

    for each in [greenlet(task), greenlet(task)] * 2:
        each.switch()
        if not each.dead:
            cuda.fake_launch(here())
