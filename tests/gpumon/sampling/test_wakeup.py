import itertools
import sys
import threading

from gpumon.sampling.wakeup import Wakeup


def test_it_wakes_a_waiting_thread_and_stays_set_until_it_is_cleared():
    wakeup = Wakeup()
    assert not wakeup.wait(0)
    threading.Timer(0.01, wakeup.set).start()
    assert wakeup.wait(60) and wakeup.wait(60) and wakeup.is_set()
    wakeup.clear()
    assert not wakeup.wait(0)


def was_interrupted(wakeup, at):
    events = itertools.count()

    def trace(*_):
        if next(events) == at:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        wakeup.wait(0.001)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_ctrl_c_at_any_line_of_a_wait_leaves_it_usable():
    for at in itertools.count():
        if not was_interrupted(wakeup := Wakeup(), at):
            break
        wakeup.set()
        assert wakeup.wait(0)
    assert at > 3
