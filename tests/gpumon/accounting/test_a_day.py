"""A simulated day against its known truth: on the node, and through a real Prometheus."""

import json
import re
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from gpumon.history.batches import store
from gpumon.history.files import open_to_write
from gpumon.history.usage import read_usage
from tests.fakes import day
from tests.fakes.host import BOOT
from tests.fakes.prometheus import Prometheus, backfill
from tests.grafana.boards import BOARDS, defaults, filled, panel_named
from tests.harness import run_gpumon

ROOT = Path(__file__).parents[3]
SEED = 1
RESTARTS = (7900, 30011, 65402)  # the first and the last fall among the short jobs
CLOCK_STEPS = {700: 2, 15000: -2, 22222: 3600, 44000: -7200, 65400: 3600}
END = BOOT + day.DAWN + day.DAY
COLUMNS = {"gpu": 0, "wasted": 1, "idle": 2}  # of the dashboard's tables, in hours; then the busy share


def samples(scrapes):
    """Both scrapers write to one Prometheus, as two jobs."""
    for scraper, moment, text in scrapes:
        labelled = text.replace("{", f'{{job="{scraper}",instance="node",')
        yield f'gpumon_build_info{{job="{scraper}",instance="node"}} 1 {moment}'
        yield from (f"{line} {moment}" for line in labelled.splitlines() if not line.startswith("#"))


def by_user(rows, factor=1):
    return {labels["user"]: value * factor for labels, value in rows}


def close_to(found, expected, tolerance, what):
    assert found.keys() == expected.keys(), what
    print(what, *(f"{user} {found[user] / expected[user] - 1:+.2%}" for user in day.USERS), sep="  ")
    assert found == pytest.approx(dict(expected), rel=tolerance), what


def panel(title, column=0, **chosen):
    values = defaults(BOARDS["workloads"]) | {"__range": "1d", "__interval": "2m"} | chosen
    query = panel_named("workloads", title)["targets"][column]["expr"]
    return filled(query, values | {"__interval_ms": 120_000})


def check_the_node(db, truth, jobs):
    assert sorted(row.pid for row in read_usage(db, 0, 2 * END, "process").rows) == [job.pid for job in jobs]
    rows = read_usage(db, 0, 2 * END, "user").rows
    for amount, expected in truth.items():
        found = {row.user: getattr(row, f"{amount}_seconds") for row in rows}
        close_to(found, expected, 0.01, f"{amount} on the node")


def check_the_manuals_queries(prometheus, truth):
    queries = re.findall(r"```promql\n(.*?)```", (ROOT / "docs/cluster/accounting.md").read_text(), re.DOTALL)
    assert len(queries) == 2
    for query, matcher in zip(queries, ("", '{job="second"}'), strict=True):
        for amount, expected in truth.items():
            asked = re.sub(r"workload_\w+", f"workload_{amount}_seconds_total{matcher}", query)
            found = by_user(prometheus.query(asked, time=END), 3600)
            close_to(
                found, expected, 0.02, f"{amount} by the manual's {'increase()' if matcher else 'query'}"
            )


def check_the_tables_and_totals(prometheus, truth):
    for amount, column in COLUMNS.items():
        found = by_user(prometheus.query(panel("By user", column), time=END), 3600)
        close_to(found, truth[amount], 0.02, f"{amount} in the table")
    shares = {user: min(1, truth["busy"][user] / held) for user, held in truth["gpu"].items()}
    close_to(by_user(prometheus.query(panel("By user", 3), time=END)), shares, 0.02, "busy in the table")
    for title, amount in (("GPU-hours", "gpu"), ("Wasted hours", "wasted"), ("Idle hours", "idle")):
        [(_, hours)] = prometheus.query(panel(title), time=END)
        assert hours * 3600 == pytest.approx(truth[amount].total(), rel=0.02)


def check_each_20_s_job_soon_after_its_burst(prometheus, jobs):
    burst = [job for job in jobs if job.user == "ada"][:30]
    rows = prometheus.query(panel("By job", user="ada", __range="1h"), time=BOOT + burst[-1].end + 120)
    found = {labels["slurm_job"]: hours * 3600 for labels, hours in rows}
    assert found == pytest.approx({str(job.pid): 20 for job in burst}, rel=0.02)


def check_the_graphs_and_records(prometheus, truth):
    rules = yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())["groups"][-1]["rules"]
    records = {rule["record"]: rule["expr"] for rule in rules}
    for what, query, step, amount in (
        ("held graph", panel("GPUs held, by user"), 120, "gpu"),
        ("wasted graph", panel("GPUs wasted, by user"), 120, "wasted"),
        ("idle graph", panel("GPUs idle, by user"), 120, "idle"),
        ("busy record", records["owner:gpumon_workload_busy_seconds:rate5m"], 300, "busy"),
    ):
        areas = Counter()
        for line in prometheus.ask("query_range", query=query, start=END - day.DAY, end=END, step=step)[
            "result"
        ]:
            areas[line["metric"]["user"]] += step * sum(float(value) for _, value in line["values"])
        close_to(areas, truth[amount], 0.02, f"the area under the {what}")


def check_that_the_commands_sources_agree(truth, history, daemon, prometheus):
    sources = [("--state-dir", history), ("--hosts", daemon.url), ("--prometheus", prometheus.url)]

    def reports(*flags):
        for source in sources:
            result = run_gpumon("usage", "--json", "--since", 0, "--until", END + day.DAY, *source, *flags)
            assert (result.returncode, result.stderr) == (0, ""), source
            yield source[0], json.loads(result.stdout)["rows"]

    orders = set()
    for source, rows in reports():
        orders.add(tuple(row["user"] for row in rows))
        for amount, expected in truth.items():
            found = {row["user"]: row[f"{amount}_seconds"] for row in rows}
            close_to(found, expected, 0.02, f"{amount} by usage {source}")
    assert len(orders) == 1
    stored, *others = (
        {(row["slurm_job"], row["user"]): row["gpu_seconds"] for row in rows}
        for _, rows in reports("--by", "job", "--user", "ada,carol")
    )
    assert {user for _, user in stored} == {"ada", "carol"}
    assert others == [pytest.approx(stored, rel=0.02)] * 2


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_each_users_seconds_are_right_on_the_node_and_through_prometheus(
    program, tmp_path, monkeypatch, serve, driver
):
    """One test, because each worker that got a share of the checks would simulate the day again."""
    jobs = day.make_jobs(SEED)
    truth = day.truth(jobs, RESTARTS)
    with closing(open_to_write(tmp_path / "history.sqlite")) as db:
        with monkeypatch.context() as patch:
            node = day.Node(tmp_path / "host", jobs, lambda batch: store(db, batch), patch)
            node.run(RESTARTS, CLOCK_STEPS)
        db.commit()
        check_the_node(db, truth, jobs)
    backfill(program("promtool"), tmp_path / "prometheus", samples(node.scrapes))
    with Prometheus(program("prometheus"), tmp_path / "prometheus", {}) as prometheus:
        check_the_manuals_queries(prometheus, truth)
        check_the_tables_and_totals(prometheus, truth)
        check_each_20_s_job_soon_after_its_burst(prometheus, jobs)
        check_the_graphs_and_records(prometheus, truth)
        (tmp_path / "daemon/state").mkdir(parents=True)
        shutil.copy(tmp_path / "history.sqlite", tmp_path / "daemon/state")
        daemon = serve("--history-retention", "100y", folder=tmp_path / "daemon", env=driver.env).ready()
        check_that_the_commands_sources_agree(truth, tmp_path / "history.sqlite", daemon, prometheus)
