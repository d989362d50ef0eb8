"""The loop that every query shares: read, print, wait, and say which GPUs did not answer."""

import argparse
import itertools
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from gpumon import errors
from gpumon.sampling.inquiry import Record
from gpumon_cli.output import open_output, warn
from gpumon_cli.smi.readers import Answer, Reader, failures

Render = Callable[[Record, Sequence[Record]], str]


def print_answers(
    reader: Reader,
    args: argparse.Namespace,
    keys: Sequence[str],
    render: Render,
    header: str = "",
    count: int | None = None,
) -> None:
    """Prints once, or each `args.interval` until Ctrl-C or `count` answers."""
    if args.interval:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    first = reader.read(keys)
    if all(gpu["state"] == "forbidden" for gpu in first[1]):
        raise errors.NotPermittedError("no permission to open the GPUs' device files")
    answers = itertools.chain([first], _later(reader, keys, args.interval) if args.interval else ())
    failed = ""
    # Only now, so that a command that fails at once leaves the file as it was.
    with open_output(args) as output:
        output.write(header)
        for system, gpus in itertools.islice(answers, count):
            output.write(render(system, [system | gpu for gpu in gpus if gpu["state"] == "up"]))
            output.flush()
            known, failed = failed, failures(gpus)
            if args.interval and count is None and failed and failed != known:
                warn(failed)
    if failed:
        raise errors.GpuLostError(failed)


def _later(reader: Reader, keys: Sequence[str], interval: float) -> Iterator[Answer]:
    """A loop outlasts a daemon's restart, and says once what is wrong meanwhile."""
    due, reachable = time.monotonic(), True
    while True:
        due = max(due + interval, time.monotonic())
        time.sleep(max(0, due - time.monotonic()))
        try:
            answer = reader.read(keys)
        except errors.GpumonError as error:
            if reachable:
                warn(str(error))
            reachable = False
        else:
            reachable = True
            yield answer
