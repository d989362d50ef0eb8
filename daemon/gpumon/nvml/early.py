"""NVML's first calls, made through ctypes before pynvml has loaded.

Failures are ignored here: the same calls through pynvml report them. Every import delays a command's
answer, and `threading` alone would take half as long as NVML's start.
"""

import _thread
import ctypes
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

FirstSample = tuple[int, float]  # the address of a GPM sample, and when it was taken

_OPENING_SECONDS = 0.1  # how long a slow GPU holds up the start; it then opens its window as usual
_GPM_SUPPORT_VERSION = 1


class _Aside:
    """Calls to the driver in a thread of their own."""

    def __init__(self, calls: "Callable[..., None]", *args: object) -> None:
        self._running = _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._run, (calls, args))

    def join(self, timeout: float = -1) -> None:
        if self._running.acquire(timeout=timeout):
            self._running.release()

    def _run(self, calls: "Callable[..., None]", args: tuple[object, ...]) -> None:
        try:
            calls(*args)
        except (OSError, AttributeError):  # no library, or an older one
            pass
        finally:
            self._running.release()


class EarlyStart(_Aside):
    """Starts NVML, which counts its starts, so that pynvml's is free. With `gpm`, also samples GPM."""

    def __init__(self, gpm: bool) -> None:
        self.samples: dict[int, FirstSample] = {}  # by GPU
        super().__init__(self._start, gpm)

    def _start(self, gpm: bool) -> None:
        nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
        if nvml.nvmlInitWithFlags(0) or not gpm or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            return
        openings = [_Aside(self._open_window, nvml, index) for index in range(count.value)]
        deadline = time.monotonic() + _OPENING_SECONDS
        for opening in openings:
            opening.join(max(0, deadline - time.monotonic()))

    def _open_window(self, nvml: ctypes.CDLL, index: int) -> None:
        handle, sample = ctypes.c_void_p(), ctypes.c_void_p()
        support = (ctypes.c_uint * 2)(_GPM_SUPPORT_VERSION, False)  # nvmlGpmSupport_t
        failed = (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            or nvml.nvmlGpmQueryDeviceSupport(handle, support)
            or not support[1]
            or nvml.nvmlGpmSampleAlloc(ctypes.byref(sample))
            or nvml.nvmlGpmSampleGet(handle, sample)
        )
        if sample.value and not failed:
            self.samples[index] = (sample.value, time.monotonic())
