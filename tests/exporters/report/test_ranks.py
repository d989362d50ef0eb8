"""Ranks and collectives in the terminal, in JSON and CSV, and in the Chrome export."""

import csv
import json
from dataclasses import replace

import pytest

from gpumon.analysis.advice import advise
from gpumon.analysis.summary import summarise
from gpumon_exporters.report import chrome, data, terminal
from tests.gpumon.analysis.collective_jobs import data_parallel


@pytest.fixture(scope="module")
def trace():
    """Every host has the same PIDs, and every process lost records."""
    played = data_parallel(ranks=48, steps=8, culprit=29, per_host=4, says="sequence").trace()
    processes = [each._replace(pid=100 + each.rank % 4, dropped=each.id) for each in played.processes]
    return replace(played, processes=processes, hosts={**played.hosts, 7: "=node7"})


@pytest.fixture(scope="module")
def report(trace):
    return summarise(trace), advise(trace)


def printed(report, top):
    text = terminal.render("job", *report, None, width=200, top=top, full_names=False)
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_terminal_stays_short_and_keeps_the_ranks_that_differ(report):
    lines = printed(report, top=3)
    assert "48 ranks of train on 12 hosts" in lines[0]
    assert sum(line.startswith("Warning: Process") for line in lines) == 1
    assert "`--json` has 47 more like this." in " ".join(lines)
    devices = [line for line in lines if "% Mean of" in line or "idle: Device" in line or "% Device" in line]
    assert devices[0].endswith("Mean of 48 devices")
    assert devices[2].endswith("Most idle: Device 29 on =node7")
    table = lines[lines.index("Ranks, by least waiting") + 2 :][:6]
    assert table[0].endswith("Rank 29 on =node7, PID 101, device 29")
    assert [line.rpartition("(")[2] for line in table[3:5]] == ["the median)", "the last)"]
    assert table[5].startswith("and 43 more")
    assert any(line.endswith("28.6 MiB 10.0 GB/s 19.6 GB/s all_reduce, 48 ranks") for line in lines)
    assert len(devices) == 3


def test_with_no_limit_every_rank_device_and_warning_is_printed(report):
    lines = printed(report, top=None)
    for words in ", PID ", "% Device ", "Warning: Process":
        assert sum(words in line for line in lines[: lines.index("Collectives, for the mean rank")]) == 48


def test_json_and_csv_have_every_rank_and_collective(report):
    document = json.loads(data.render_json(*report, None))
    rows = list(csv.DictReader(data.render_csv(*report, None).splitlines()))
    for table in "ranks", "collectives":
        own = [row for row in rows if row["table"] == table]
        assert len(own) == {"ranks": 48, "collectives": 3}[table]
        for row, whole in zip(own, document[table], strict=True):
            written = {name: "" if value is None else str(value) for name, value in whole.items()}
            assert {name: row[name].removeprefix("'") for name in whole} == written
    assert {row["host"] for row in rows if "node7" in row["host"]} == {"'=node7"}


def test_the_export_keeps_each_rank_apart_and_above_its_gpu(trace):
    events = json.loads("".join(chrome.render(trace)))["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    order = {it["pid"]: it["args"]["sort_index"] for it in events if it["name"] == "process_sort_index"}
    assert len(set(names.values())) == len(order) == 96
    assert [names[pid] for pid in sorted(order, key=order.get)][10:13] == [
        "Rank 5: train (101 on node1)",
        "Rank 5: Device 5 on node1",
        "Rank 6: train (102 on node1)",
    ]
    first = [each for each in events if each.get("args", {}).get("Seq") == 1]
    assert len({each["pid"] for each in first}) == len(first) == 48
