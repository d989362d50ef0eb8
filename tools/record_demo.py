"""Records the demo on a real GPU: `python -m tools.record_demo OUTPUT`. Needs PyTorch."""

import gzip
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import gpumon
from gpumon_exporters.documents import to_json
from tests.gpu.job import Job

UUID = "GPU-11111111-2222-3333-4444-555555555555"


def anonymous(snapshot):
    """Without what identifies the machine."""
    gpu = snapshot.gpus[0]
    gpu = gpu._replace(uuid=UUID, readings={**gpu.readings, "serial": "1650000000001"})
    return snapshot._replace(host="demo", gpus=(gpu,), boot_id=None)


def main():
    """A job trains beside one that holds memory. A launch-bound one joins it, and then runs alone."""
    with Job("hold"), Job() as training, gzip.GzipFile(sys.argv[1], "wb", mtime=0) as output:
        frames = gpumon.snapshots(1.0)
        launcher = ThreadPoolExecutor()
        for second, snapshot in islice(enumerate(frames), 3, 40):  # once the averages have settled
            output.write(to_json(anonymous(snapshot)).encode() + b"\n")
            if second == 8:
                joining = launcher.submit(Job, "launches")
            if second == 30:
                training.process.kill()
        with joining.result():
            frames.close()


if __name__ == "__main__":
    main()
