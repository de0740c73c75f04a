import os
import subprocess
import sys

import pytest

from packattn.bench import workers
from packattn.bench.workers import Failed, Worker
from tests.processes import Mark, wait_until

GROUP = {"group": {"preexec_fn": os.setpgrp}}  # as ninja starts a compiler


def test_a_worker_keeps_its_state_past_an_exception_and_a_hang_ends_its_children(monkeypatch):
    mark = Mark(monkeypatch)
    with Worker() as worker:
        worker.call(os.umask, 0o27)
        with pytest.raises(Failed, match="ValueError: invalid literal"):
            worker.call(int, "seven")
        assert worker.call(os.umask, 0) == 0o27
        worker.call(exec, "import subprocess; subprocess.Popen(['sleep', '600'], **group)", GROUP)
        assert wait_until(lambda: ["sleep", "600"] in mark.running())
        worker.submit(os.system, "sleep 600")
        assert workers.ready([worker], 0) == []
        with pytest.raises(Failed, match=r"did not finish within 0\.1 s"):
            worker.result(0.1)
        assert mark.left_behind() == []
        with pytest.raises(Failed, match="has ended"):
            worker.call(int)


def test_a_paused_worker_dies_with_a_killed_parent(monkeypatch):
    mark = Mark(monkeypatch)
    program = (
        "import os; from packattn.bench.workers import Worker\n"
        "worker = Worker(); worker.call(os.system, 'sleep 600 &')\n"
        "worker.tree.pause()\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert mark.left_behind() == []
