"""Finds the processes that a test has left behind, by a mark in their environment."""

import contextlib
import os
import time
import uuid

import psutil


class Mark:
    def __init__(self, monkeypatch):
        self.value = uuid.uuid4().hex
        monkeypatch.setenv("PACKATTN_TEST_MARK", self.value)

    def running(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PACKATTN_TEST_MARK") == self.value and not _ours(process):
                    found.append(process.cmdline())
        return found

    def left_behind(self):
        """A kill takes effect a moment after it is sent."""
        wait_until(lambda: not self.running(), patience=20)
        return self.running()


def wait_until(condition, patience=300):
    deadline = time.monotonic() + patience
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def _ours(process):
    """multiprocessing keeps one helper for as long as pytest lives."""
    return process.ppid() == os.getpid() and "resource_tracker" in " ".join(process.cmdline())
