from gpumon.model.health import STALLED, Symptom
from gpumon_cli.cluster import model
from gpumon_cli.cluster.daemons import node_of
from gpumon_cli.cluster.view import frame
from tests.fakes.symptoms import card, node


def test_the_nodes_of_one_job_share_a_line_and_come_before_the_sound_ones():
    def stalled(address, command):
        symptoms = (Symptom(STALLED, "", command),)
        return node_of(address, node(card()._replace(flags=(STALLED,), symptoms=symptoms), at=0))

    commands = {"b": "--job 7", "c": "--job 7", "d": "-i 0", "e": "-i 0\x1b[2J"}
    nodes = [stalled(address, f"gpumon why {command}") for address, command in commands.items()]
    nodes += [stalled("f", "gpumon why -i 0"), node_of("a", node(card(), at=0))]
    fleet = model.fleet(nodes, model.Filter())
    lines = [line.plain for line in frame(fleet, 200)]
    assert [each.address for each in fleet.nodes] == list("bcdefa")
    notes = [line.partition(" busy but stalled")[0] for line in lines if "gpumon why" in line]
    assert notes == ["b and 1 more: 2 GPUs", "d: 1 GPU", "e: 1 GPU", "f: 1 GPU"]
    assert "\x1b" not in "".join(lines)
