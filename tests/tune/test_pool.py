import os
import time
from contextlib import closing
from functools import partial

from packattn.bench.workers import Failed
from packattn.cli.pool import Pool


def test_a_trial_that_raises_or_crashes_costs_its_process_and_no_other_trial():
    trials = {
        "first": os.getpid,
        "again": os.getpid,
        "raises": partial(int, "x"),
        "crashes": partial(os._exit, 3),
        "last": os.getpid,
    }
    with closing(Pool(2, time_limit=120)) as pool:
        found = dict(pool.run(trials, time.monotonic() + 600, alone=True))
    assert found["first"] == found["again"] != found["last"] != os.getpid()
    assert "ValueError: invalid literal" in str(found["raises"])
    assert "ended with status 3" in str(found["crashes"])


def test_a_trial_that_hangs_fails_and_one_that_the_deadline_cuts_off_has_no_outcome():
    trials = dict.fromkeys("abc", partial(time.sleep, 600))
    with closing(Pool(2, time_limit=0.2)) as pool:
        found = dict(pool.run(trials, time.monotonic() + 600))
    assert all(isinstance(found[key], Failed) for key in trials)
    assert "did not finish within 0.2 s" in str(found["c"])
    with closing(Pool(2, time_limit=600)) as pool:
        assert list(pool.run(trials, time.monotonic() + 0.2)) == []
