import os
import pickle
import subprocess
import sys

from gpumon.sampling.schedule import Plan


def test_a_worker_that_greets_nobody_exits_in_silence(driver):
    answers, stdout = os.pipe()
    os.close(answers)
    command = [sys.executable, "-m", "gpumon.sampling.worker"]
    with subprocess.Popen(
        command, env=driver.env, stdin=subprocess.PIPE, stdout=stdout, stderr=subprocess.PIPE, bufsize=0
    ) as worker:
        os.close(stdout)
        worker.stdin.write(pickle.dumps(Plan(1)))
        assert (worker.wait(30), worker.stderr.read()) == (0, b"")
