import signal

import pytest

from dgpath.executors.stopping import Stopped, stop_on, stop_points
from dgpath.executors.task import run_job


def test_a_job_with_stop_points_ends_its_step_and_saves():
    events = []
    with pytest.raises(Stopped), stop_on([signal.SIGUSR2]), stop_points() as stop_if_asked:
        for step in range(5):
            if step == 2:
                signal.raise_signal(signal.SIGUSR2)
            events.append(step)
            stop_if_asked(lambda: events.append("saved"))
    assert events == [0, 1, 2, "saved"]
    with stop_points() as stop_if_asked:
        stop_if_asked(pytest.fail)


def test_any_other_job_stops_at_once_and_has_not_failed():
    with pytest.raises(Stopped), stop_on([signal.SIGUSR2]):
        run_job(signal.raise_signal, 0, signal.SIGUSR2)
