"""A command's first worker, forked so early that GPM's window passes while the imports run.

Keep its own imports light.
"""

import os

# The imports wait this long for the early calls, each of which would else queue behind them for the GIL.
_UNDISTURBED_SECONDS = 0.03


class HeadStart:
    """Safe only in a young process with one thread. The worker exits when `requests` closes."""

    def __init__(self) -> None:
        (stdin, self.requests), (self.answers, stdout) = os.pipe(), os.pipe()
        self._ended = False
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _be_worker(stdin, stdout)
            finally:
                os._exit(1)
        os.close(stdin)
        os.close(stdout)

    def kill(self) -> None:
        import signal
        from contextlib import suppress

        if not self._ended:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        try:
            status = os.waitpid(self._pid, 0)[1]
        except ChildProcessError:  # our caller ignores SIGCHLD
            status = 0
        self._ended = True
        return os.waitstatus_to_exitcode(status)


def take_stdout() -> int:
    """A worker's descriptor for its messages. NVML's stub library prints a warning, which goes to stderr."""
    answers = os.dup(1)
    os.dup2(2, 1)
    return answers


def _be_worker(stdin: int, stdout: int) -> None:
    os.setsid()
    os.dup2(stdin, 0)
    os.dup2(stdout, 1)
    os.closerange(3, 1024)
    answers = take_stdout()
    from gpumon.nvml.early import EarlyStart

    early = EarlyStart(gpm=True)
    early.join(_UNDISTURBED_SECONDS)
    from gpumon.sampling.worker import main

    main(answers, early)
