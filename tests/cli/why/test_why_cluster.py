"""`gpumon why --hosts` on real daemons with skewed clocks, whose real ranks meet in a collective."""

import pytest

from gpumon.traces.loading import load
from tests.fakes.cluster import JOB
from tests.fakes.starved import needs_memory_access

pytestmark = [needs_memory_access, pytest.mark.timeout(300)]
SKEWS_SECONDS = (0, 3600.25, -42.5)


def test_every_node_is_recorded_on_one_clock(start_cluster, tmp_path, vacant_address):
    cluster = start_cluster(skews_seconds=SKEWS_SECONDS)
    cluster.ranks.befall(3, "slow")
    done = cluster.why("--job", JOB, "-o", tmp_path / "a.gpumon", hosts=[*cluster.addresses, vacant_address])
    print(done.stdout, done.stderr)
    trace = load(tmp_path / "a.gpumon")
    assert [(each.rank, trace.hosts[each.host]) for each in trace.processes] == [
        (rank, f"node{rank // 2}") for rank in range(6)
    ]
    assert cluster.stored_traces() == []
