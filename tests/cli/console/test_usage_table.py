from gpumon.history.usage import Usage, UsageRow
from gpumon_cli.console.usage import usage_lines


def test_a_long_note_is_wrapped_because_a_terminal_would_crop_its_cure():
    row = UsageRow(gpu_seconds=3600, unknown_seconds=3600)
    usage = Usage(0, 3600, "user", (), 0, unheld=row, total=row, covered_seconds=3600)
    lines = [line.plain for line in usage_lines(usage, 80)]
    assert max(map(len, lines)) <= 80
    assert " ".join(" ".join(lines).split()).endswith("shown as not held. `gpumon doctor` says why.")
