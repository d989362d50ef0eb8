"""Runs each query through nvidia-smi and through gpumon under that name, on a GPU in training."""

import re
import shutil
import subprocess
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness import eventually
from tests.smi import ALL_GPU_FIELDS, APP_FIELDS, link, without_times

pytestmark = pytest.mark.gpu

SECTIONS = """MEMORY UTILIZATION ECC TEMPERATURE POWER CLOCK COMPUTE PIDS PERFORMANCE SUPPORTED_CLOCKS
    PAGE_RETIREMENT ACCOUNTING ENCODER_STATS SUPPORTED_GPU_TARGET_TEMP VOLTAGE FBC_STATS ROW_REMAPPER
    GSP_FIRMWARE_VERSION POWER_SMOOTHING POWER_PROFILES MEMORY,POWER"""
EXACT = [
    "-L",
    "--version",
    f"--query-compute-apps={APP_FIELDS} --format=csv",
    "--query-compute-apps=pid,name,used_memory --format=csv,noheader,nounits",
    "--query-gpu=gpu_name,gpu_bus_id,clocks.max.mem,power.limit --format=csv,nounits -i 0,0",
    "--query-gpu=nope --format=csv",
    "--query-gpu=index -i 0,99",
    "--query-remapped-rows=gpu_bus_id,remapped_rows.dbe,remapped_rows.pending --format=csv",
    "--query-supported-clocks=gpu_name,mem,gr --format=csv",
    "-i 99",
    "-q -d nope",
    "--bogus",
]
LOGS = ["-q", "-a -d COMPUTE", "-q -x", *(f"-q -d {section}" for section in SECTIONS.split())]
MONITORS = [
    "dmon -c 2",
    "dmon -c 2 -s pucvmet -o DT",
    "dmon -c 1 -s me --format csv",
    "dmon -c 1 -s m --format nounit",
    "dmon -c 1 -s m --format noheader",
    "dmon -c 1 -s m -o T --format csv,nounit",
    "dmon -c 4 -s m --gpm-metrics 1,2,3,5,10,20",  # nvidia-smi's first two lines have no values
    "pmon -c 3",
    "pmon -c 3 -s um -o DT",
]
EVERY_FIELD = f"--query-gpu={ALL_GPU_FIELDS} --format=csv"

# The manual's table has these.
UNEXPOSED = re.compile(r"gpu.part.number|sparse.operation|host.?max|max_host_link", re.I)
# How far a value may move between two reads a moment apart, by its unit or its name.
NOISE = {
    r"KB/s|MB/s|pviol|^pci[rt]x|Number of Samples| sec|Min  .*[%W]|Avg  |\d us": float("inf"),
    r" W\b|pwr": 200,
    r"MHz|pclk": 350,
    r"%": 25,
    r" C\b|temperature": 6,
}
FLICKERING = re.compile(r"sw.power.cap\b|reasons.active", re.I)
NUMBER = re.compile(r" *\d+(?:\.(\d+))?")


@pytest.fixture(scope="module")
def both(training, tmp_path_factory):
    """Each query's results from nvidia-smi and from gpumon. They are kept in the test's folder."""
    folder = tmp_path_factory.mktemp("smi", numbered=False)
    programs = {"nvidia": shutil.which("nvidia-smi"), "gpumon": link(folder)}

    def run(query):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        running = [subprocess.Popen([program, *query.split()], **options) for program in programs.values()]
        return [(process.communicate(timeout=60)[0], process.returncode) for process in running]

    # Power and utilization are averages over a second, and climb steeply as the job starts.
    _, started = training.progress()
    eventually(lambda: training.progress()[1] > started + 2)
    queries = [*MONITORS, *EXACT, *LOGS, EVERY_FIELD, ""]
    with ThreadPoolExecutor(5) as pool:
        results = dict(zip(queries, pool.map(run, queries), strict=True))
    for side, name in enumerate(programs):
        log = "".join(f"$ {query}\n{pair[side][0]}exit {pair[side][1]}\n" for query, pair in results.items())
        Path(folder, f"{name}.txt").write_text(log)
    return {query: [(without_times(text), code) for text, code in pair] for query, pair in results.items()}


def shape(text):
    """The text with each number reduced to its count of decimals."""
    return NUMBER.sub(lambda number: f"#{len(number[1] or '')}", text)


def agree(theirs, ours, name=""):
    labelled = f"{name} {theirs}"
    if theirs == ours or FLICKERING.search(labelled):
        return True
    if UNEXPOSED.search(labelled):
        return "N/A" in ours
    noise = next((limit for pattern, limit in NOISE.items() if re.search(pattern, labelled)), 0)
    numbers = zip(NUMBER.finditer(theirs), NUMBER.finditer(ours), strict=False)
    return shape(theirs) == shape(ours) and all(abs(float(a[0]) - float(b[0])) <= noise for a, b in numbers)


def paired(both, query):
    (theirs, their_code), (ours, our_code) = both[query]
    assert their_code == our_code == 0
    return list(zip(theirs.split("\n"), ours.split("\n"), strict=True))


@pytest.mark.parametrize("query", EXACT)
def test_facts_and_refusals_are_identical(both, query):
    theirs, ours = both[query]
    assert ours == theirs


def test_every_gpu_field_agrees(both):
    (header, our_header), *rows = paired(both, EVERY_FIELD)
    assert our_header == header
    for theirs, ours in rows[:-1]:
        cells = zip(theirs.split(", "), ours.split(", "), header.split(", "), strict=True)
        assert [cell for cell in cells if not agree(*cell)] == []


@pytest.mark.parametrize("query", LOGS)
def test_the_log_agrees_line_by_line(both, query):
    assert [pair for pair in paired(both, query) if not agree(*pair)] == []


def test_the_xml_has_the_same_elements(both):
    theirs, ours = ([node.tag for node in ElementTree.fromstring(text).iter()] for text, _ in both["-q -x"])
    assert ours == theirs


def test_the_table_has_the_same_layout_and_facts(both):
    for theirs, ours in paired(both, ""):
        assert (len(ours), shape(ours)) == (len(theirs), shape(theirs))
        assert re.findall(r"\d+MiB", ours) == re.findall(r"\d+MiB", theirs)
        assert ours == theirs or "W /" in theirs


@pytest.mark.parametrize("query", MONITORS)
def test_monitors_agree_column_by_column(both, query):
    lines = paired(both, query)
    headings = [pair for pair in lines if pair[0].startswith("#")]
    assert [ours for _, ours in headings] == [theirs for theirs, _ in headings]
    words = [re.findall(r"[^\s,#][^\s,]*|(?<= )#", theirs) for theirs, _ in headings]
    names = [" ".join(parts) for parts in zip(*words, strict=True)]
    theirs, ours = lines[-2]
    if "csv" not in query:
        assert len(ours) == len(theirs)
    cells = zip(theirs.replace(",", " ").split(), ours.replace(",", " ").split(), strict=True)
    assert [cell for place, cell in enumerate(cells) if not agree(*cell, names[place] if names else "")] == []
