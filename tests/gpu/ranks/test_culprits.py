"""`gpumon why` on real NCCL ranks, with faults and culprits drawn at random. `-s` shows each answer.

With RANK_RECORDINGS set, the traces are kept in that folder.
"""

import json
import os
import random
import re
import secrets
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gpu.ranks import SCRIPT, Ranks
from tests.harness import GPUMON, run_gpumon

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch"),
]
SLOW, HUNG = ("loader", "forward", "backward"), ("stuck", "mismatch", "killed")
RUNS_OF_EACH, WINDOW_SECONDS, NCCL_TIMEOUT_SECONDS = 5, 3, 7
PLANTED_LINES = {
    found[1]: number
    for number, line in enumerate(SCRIPT.read_text().splitlines(), 1)
    if (found := re.search(r"# planted: (\w+)", line))
}


@pytest.fixture
def folder(tmp_path):
    path = Path(os.environ.get("RANK_RECORDINGS", tmp_path))
    path.mkdir(parents=True, exist_ok=True)
    return path


def ask(path, *flags):
    """As a user would, with no PID. Gives the report and how long it took."""
    began = time.monotonic()
    done = run_gpumon("why", "-d", WINDOW_SECONDS, "--json", "-o", path, *flags)
    assert done.returncode == 0, done.stderr
    report, seconds = json.loads(done.stdout), time.monotonic() - began
    print(f"{path.stem} ({seconds:.1f} s): {report['verdict']}")
    return report, seconds


def blamed(report):
    return [rank for finding in report["findings"] for rank in finding["ranks"]]


def outcome(report, fault, culprit):
    if blamed(report) != [culprit]:
        return "wrong" if blamed(report) else "missed"
    first = report["findings"][0]
    if first["rule"] != ("straggler" if fault in SLOW else "hung"):
        return "missed"
    line = first["location"] and first["location"]["line"]
    return "named" if fault == "killed" or line == PLANTED_LINES[fault] else "named without its line"


def run_once(ranks, fault, culprit, path, *, dies_meanwhile):
    if dies_meanwhile:
        ranks.plant("stuck", culprit)
        threading.Timer(1.5, ranks.processes[culprit].kill).start()
    else:
        ranks.plant(fault, culprit)
    report, seconds = ask(path)
    if fault == "stuck":
        ranks.plant("none")  # which returns only if the job goes on
    return outcome(report, fault, culprit) if seconds < 10 else "late"


def test_the_culprit_is_named_in_28_of_30_runs_and_a_wrong_one_in_none(folder, tmp_path):
    draw = random.Random(seed := random.randrange(10**6))
    mendable, last = [*SLOW, "stuck"] * RUNS_OF_EACH, ["mismatch", "killed"] * RUNS_OF_EACH
    draw.shuffle(mendable)
    outcomes = Counter()
    with ExitStack() as cleanup:

        def start():
            return cleanup.enter_context(closing(Ranks(tmp_path, draw.choice((3, 4)), NCCL_TIMEOUT_SECONDS)))

        following = start()
        for number, fault in enumerate(last):
            with closing(following) as ranks:
                ranks.begin()
                following = start()  # its imports run meanwhile
                for each in (mendable.pop(), mendable.pop(), fault):
                    culprit = draw.randrange(len(ranks.pids))
                    path = folder / f"{outcomes.total():02}-{each}-{culprit}.gpumon"
                    dies_meanwhile = each == "killed" and number % 4 == 3
                    outcomes[run_once(ranks, each, culprit, path, dies_meanwhile=dies_meanwhile)] += 1
    print(f"seed {seed}: {outcomes}")
    assert outcomes["named"] >= 28 and not outcomes["wrong"]


def joined_answer(ranks, folder):
    """One command for each rank, as under srun."""
    command = [*GPUMON, "why", "-d", str(WINDOW_SECONDS), "-o", f"{folder}/"]
    for each in [subprocess.Popen([*command, "-p", str(pid)], stdout=-1) for pid in ranks.pids]:
        each.communicate()
    return json.loads(run_gpumon("report", folder, "--json").stdout)


def test_sound_jobs_get_no_culprit_and_other_ways_to_ask_name_it_too(folder, tmp_path):
    answers = {}
    with closing(Ranks(tmp_path, timeout_seconds=15)) as ranks:
        ranks.begin()
        answers["balanced"] = ask(folder / "balanced.gpumon")[0]
        ranks.plant("checkpoint")
        answers["checkpoint"] = ask(folder / "checkpoint.gpumon")[0]
        ranks.plant("forward", 1)
        answers["kernels"] = ask(folder / "kernels.gpumon", "--kernels")[0]
        answers["files"] = joined_answer(ranks, folder / "files")
        ranks.plant("stuck", 2)
        ranks.processes[2].send_signal(signal.SIGSTOP)
        try:
            answers["stopped"] = ask(folder / "stopped.gpumon")[0]
        finally:
            ranks.processes[2].send_signal(signal.SIGCONT)
        ranks.plant("pipeline")
        answers["pipeline"] = ask(folder / "pipeline.gpumon")[0]
    assert [process.returncode for process in ranks.processes] == [0] * 4
    assert {name: blamed(report) for name, report in answers.items()} == {
        **{name: [] for name in ("balanced", "checkpoint", "pipeline")},
        "kernels": [1],
        "files": [1],
        "stopped": [2],
    }
    assert [name for name, report in answers.items() if report["status"] == "hung"] == ["stopped"]


def test_a_daemon_gives_the_same_answers(serve, folder, tmp_path):
    (token := tmp_path / "admin.token").write_text(secrets.token_hex())
    token.chmod(0o600)
    with closing(Ranks(tmp_path, timeout_seconds=15)) as ranks:
        daemon = serve("--stacks", "--admin-token-file", token, env=os.environ).ready()
        ranks.begin()
        outcomes = []
        for fault, culprit in ("backward", 3), ("stuck", 1):
            ranks.plant(fault, culprit)
            daemon.next_sample()
            report, _ = ask(folder / f"hosts-{fault}.gpumon", "--hosts", daemon.url, "--token-file", token)
            print(report["warnings"], report["hosts"], report["devices"][0]["load"])
            outcomes.append(outcome(report, fault, culprit))
        ranks.plant("none")
    assert outcomes == ["named", "named"]
