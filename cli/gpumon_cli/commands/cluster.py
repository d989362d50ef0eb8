"""`gpumon cluster`: the GPUs of many nodes, once or live."""

import argparse
import gc
import json
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing

from gpumon.errors import GpumonError, InvalidInputError, UnavailableError
from gpumon.sampling.schedule import Ticker
from gpumon_cli.arguments import Parser, add_loop_flags, interval_seconds, whole_number
from gpumon_cli.cluster import model
from gpumon_cli.cluster.daemons import Daemons
from gpumon_cli.cluster.hosts import addresses
from gpumon_cli.cluster.prometheus import Prometheus
from gpumon_cli.cluster.view import frame
from gpumon_cli.console.frame import notice, stamp
from gpumon_cli.console.screen import Screen
from gpumon_cli.files import read_token
from gpumon_exporters.documents import to_json

HOSTS_TIMEOUT_SECONDS = 3.0
PROMETHEUS_TIMEOUT_SECONDS = 30.0


def parser() -> argparse.ArgumentParser:
    parser = Parser(
        "gpumon cluster",
        "Show a fleet's totals, then its nodes with the troubled first.",
        "examples:\n"
        "  gpumon cluster --prometheus http://prometheus:9090 --unhealthy\n"
        "  gpumon cluster --hosts 'gpu[01-64]' --free 4 --model h100",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--prometheus", metavar="URL",
        help="read Prometheus, Thanos or Mimir; https://USER@HOST logs in with the password in --token-file",
    )  # fmt: skip
    source.add_argument(
        "--hosts", action="append", metavar="HOSTS",
        help="ask the daemons: HOST[:PORT],..., a Slurm range such as gpu[01-64], or a file of these",
    )  # fmt: skip
    add_loop_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON; in a loop, one document a line")

    add = parser.add_argument_group("filters (a GPU must pass all)").add_argument
    add(
        "--free",
        nargs="?",
        const=1,
        type=whole_number,
        metavar="N",
        help="free GPUs, on nodes with N or more",
    )
    add("--model", metavar="TEXT", help="GPUs whose model has this in its name, such as h100")
    add("--user", metavar="NAME", help="GPUs that this user or Kubernetes namespace uses or was given")
    add("--unhealthy", action="store_true", help="degraded and failed GPUs, and nodes in trouble")

    add = parser.add_argument_group("connection").add_argument
    add(
        "--timeout", type=interval_seconds, metavar="SEC",
        help=f"how long to wait (default: {HOSTS_TIMEOUT_SECONDS:g} for all the daemons, "
        f"{PROMETHEUS_TIMEOUT_SECONDS:g} for Prometheus)",
    )  # fmt: skip
    add("--token-file", metavar="FILE", help="a file with the daemons' read token, or Prometheus's token")
    add("--ca-file", metavar="FILE", help="the CA certificates to check the servers' against")
    add("--selector", metavar="MATCHERS", help='with --prometheus: only these series, such as site="west"')
    add("--tenant", type=_tenant, metavar="ID", help="with --prometheus: Mimir's tenant (X-Scope-OrgID)")
    return parser


def run(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(200_000)  # or the collector keeps walking a large fleet while it is read
    read = _reader(args)
    wanted = model.Filter(free=args.free, model=args.model, user=args.user, unhealthy=args.unhealthy)
    ticker = Ticker(args.interval or 1)
    with closing(Screen(sys.stdout, live=bool(args.interval))) as screen:

        def show(survey: model.Survey) -> model.Fleet:
            fleet = model.fleet(survey.nodes, wanted, survey.warnings)
            if args.json:
                print(to_json(fleet), flush=True)
            else:
                screen.show(frame(fleet, screen.width))
            return fleet

        ticker.beat()
        fleet = show(read())
        while args.interval:
            time.sleep(ticker.remaining())
            ticker.beat()
            try:
                show(read())
            except GpumonError as error:  # a loop outlasts a restart of Prometheus
                if args.json:
                    print(json.dumps({"timestamp_seconds": time.time(), "error": str(error)}), flush=True)
                else:
                    screen.show(notice(f"{stamp(time.time())}  {error}", "bold red", screen.width))
    if fleet.totals.nodes_unreachable == fleet.totals.nodes:
        raise UnavailableError("no node answers")
    return 0


def _reader(args: argparse.Namespace) -> Callable[[], model.Survey]:
    token = read_token(args.token_file)
    if args.hosts is None:
        timeout = args.timeout or PROMETHEUS_TIMEOUT_SECONDS
        selector = args.selector or ""
        return Prometheus(args.prometheus, token, args.ca_file, timeout, selector, args.tenant).read
    if args.selector or args.tenant:
        raise InvalidInputError("--selector and --tenant go with --prometheus, not --hosts")
    return Daemons(addresses(args.hosts), token, args.ca_file, args.timeout or HOSTS_TIMEOUT_SECONDS).read


def _tenant(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise argparse.ArgumentTypeError(f"expected a tenant's id in ASCII, not {text!r}")
    return text
