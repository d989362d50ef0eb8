from gpumon.sampling import workers
from gpumon.sampling.schedule import Plan


class Unkillable:
    alive = True

    def __init__(self, plan, head_start):
        pass

    def kill(self):
        pass


def test_no_worker_is_started_while_too_many_are_stuck(monkeypatch):
    monkeypatch.setattr(workers, "Link", Unkillable)
    monkeypatch.setattr(workers, "ABANDONED_SECONDS", -1)
    pool, stuck = workers.Workers(Plan(1)), []
    for _ in range(20):
        if link := pool.spawn():
            pool.dismiss(link)
            stuck.append(link)
    assert len(stuck) == pool.abandoned == workers.MOST_ABANDONED
    stuck[0].alive = False
    assert pool.spawn() is not None
