"""`gpumon why --hosts` on real daemons with skewed clocks, whose real ranks meet in a collective."""

import json
import signal
import subprocess

import pytest

from tests.fakes.cluster import JOB, SLOW, STUCK
from tests.fakes.starved import document_of, needs_memory_access
from tests.harness import GPUMON, eventually, run_gpumon

pytestmark = [needs_memory_access, pytest.mark.timeout(400)]
SKEWS_SECONDS = (0, 3600.25, -242.5)


def culprits(document):
    """The rule, the ranks, the hosts and the line's text of each finding about ranks."""
    return [
        (each["rule"], each["ranks"], each["hosts"], each["location"] and each["location"]["text"])
        for each in document["findings"]
        if each["rule"] in ("straggler", "hung")
    ]


def states(document):
    return {each["state"]: each["ranks"] for each in document["rank_groups"]}


def test_a_slow_rank_is_named_with_its_host_and_line_and_balanced_ranks_are_not(start_cluster, tmp_path):
    cluster = start_cluster(skews_seconds=SKEWS_SECONDS)
    by_another_name = cluster.addresses[1].replace("127.0.0.1", "localhost")
    balanced = document_of(cluster.why("--json", hosts=[*cluster.addresses, by_another_name]))
    assert culprits(balanced) == [], balanced["verdict"]
    assert [(each["rank"], each["host"]) for each in balanced["ranks"]] == [
        (rank, f"node{rank // 2}") for rank in range(6)
    ]
    for host, skew in zip(balanced["hosts"], SKEWS_SECONDS, strict=True):
        assert abs(host["clock_offset_seconds"] - skew) <= host["clock_error_seconds"] < 10
    assert balanced["window_seconds"] < 100  # the least skew is more

    cluster.befall(3, "slow")
    kept = tmp_path / "job.gpumon"
    slow = document_of(cluster.why("--job", f"{JOB}.0", "--json", "-o", kept, seconds=2.5))
    assert culprits(slow) == [("straggler", [3], ["node1"], SLOW)], slow["verdict"]
    assert document_of(run_gpumon("report", kept, "--json")) == slow
    assert cluster.stored_traces() == []

    cluster.nodes[0].process.kill()
    cluster.nodes[0].process.wait()
    answer = " ".join(cluster.why("--job", JOB, seconds=2.5).stdout.split())
    assert answer.startswith("Rank 3 on node1 keeps") and " ".join(SLOW.split()) in answer
    assert f"Nothing came from {cluster.addresses[0]}: " in answer and "check that the node is up" in answer


def test_a_stuck_rank_and_a_killed_one_are_named_and_a_dead_nodes_ranks_are_not(
    start_cluster, vacant_address
):
    cluster = start_cluster(skews_seconds=SKEWS_SECONDS)
    without_node0 = [vacant_address, *cluster.addresses[1:]]
    cluster.befall(4, "hang")
    cluster.unlist(4)
    for hosts, missing in ((cluster.addresses, None), (without_node0, [0, 1])):
        stuck = document_of(cluster.why("--job", JOB, "--json", hosts=hosts, seconds=2))
        assert culprits(stuck) == [("hung", [4], ["node2"], STUCK)], stuck["verdict"]
        assert (stuck["status"], states(stuck).get("missing")) == ("hung", missing)

    def has_recorded(seconds):
        traces = [node.admin.get("/traces").json() for node in cluster.nodes[1:]]
        return all(traces) and min(each[0]["recorded_seconds"] for each in traces) > seconds

    command = [*GPUMON, *map(str, cluster.command("--job", JOB, "--json", hosts=without_node0, seconds=200))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=cluster.env) as asking:
        try:
            eventually(lambda: has_recorded(1), timeout=60)
            cluster.ranks.kill(4)
            killed_at = cluster.nodes[2].admin.get("/traces").json()[0]["recorded_seconds"]
            eventually(lambda: has_recorded(killed_at + 1))
        finally:
            asking.send_signal(signal.SIGINT)
        killed = json.loads(asking.stdout.read())
    assert [each[:3] for each in culprits(killed)] == [("hung", [4], ["node2"])], killed["verdict"]
    assert states(killed) == {"died": [4], "waiting": [2, 3, 5], "missing": [0, 1]}
    assert cluster.stored_traces() == []

    gone = document_of(cluster.why("--job", JOB, "--json", seconds=2))
    assert states(gone) == {"died": [4], "waiting": [0, 1, 2, 3, 5]}, gone["verdict"]
