"""Pauses, resumes or kills a process together with all the processes that it has started.

The process must call `setsid`, which makes it a session leader. A process group would not do,
because ninja gives each compiler a group of its own. This file is also the watchdog's program, so
it imports nothing of packattn.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys


class ProcessTree:
    """Starts a watchdog, which kills the tree if this process dies, even by SIGKILL."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        command = [sys.executable, "-I", "-S", __file__, str(leader)]
        self._watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def pause(self) -> None:
        _send(self._leader, signal.SIGSTOP)

    def resume(self) -> None:
        _send(self._leader, signal.SIGCONT)

    def kill(self) -> None:
        _send(self._leader, signal.SIGKILL)
        self._watchdog.kill()
        self._watchdog.communicate()


def _send(leader: int, number: int) -> None:
    reached: set[int] = set()
    while found := _members(leader) - reached:  # again, for any that were started meanwhile
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        reached |= found


def _members(leader: int) -> set[int]:
    """The pids in the leader's session. With no /proc, as on a Mac, only its process group."""
    members = {leader, -leader}
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError):
            if os.getsid(int(name)) == leader:
                members.add(int(name))
    return members


if __name__ == "__main__":
    sys.stdin.read()  # until the process that started this one is gone
    _send(int(sys.argv[1]), signal.SIGKILL)
