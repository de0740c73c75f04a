"""`packattn bench` with faulty contenders. It sends its parent SIGTERM once only a compile is left.

Each fault shows on the second case, so that the contender has figures to keep.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time

import psutil

from packattn.bench import processes, results, runner, timer
from packattn.bench.ceilings import Ceilings
from packattn.bench.contenders import CONTENDERS
from packattn.bench.contenders.sdpa import Loop
from packattn.cli import main
from tests.processes import wait_until

FAULTY = "gsm8k"


class Faulty(Loop):
    def attend(self, *arguments):
        if self.case.workload == FAULTY:
            self.fault()
        return super().attend(*arguments)


class Hangs(Faulty):
    def fault(self):
        time.sleep(3600)


class LosesItsDevice(Faulty):
    def fault(self):
        timer.synchronize = lambda device: self.fault()
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


class Crashes(Faulty):
    def fault(self):
        ctypes.string_at(0)


class CompilesForEver(Faulty):
    def fault(self):
        subprocess.run(["sleep", "3600"], preexec_fn=os.setpgrp)


PLANTED = {
    "packattn-cuda": Hangs,
    "packattn-cuda-nondet": LosesItsDevice,
    "flash-attn-3": Crashes,
    "flex": CompilesForEver,
    "sdpa-loop": Loop,
}


def run():
    call, write = processes.ContenderProcess.call, results.write

    def is_paused(process):
        return process.status() == psutil.STATUS_STOPPED

    def impatient(process, measure, time_limit):
        assert wait_until(lambda: any(map(is_paused, psutil.Process().children())), patience=20)
        will_hang = process.make is Hangs and measure.args[1].workload == FAULTY
        return call(process, measure, 0.1 if will_hang else time_limit)

    def then_terminate(path, result):
        write(path, result)
        if [len(case["contenders"]) for case in result["cases"]] == [len(PLANTED) - 1] * 3:
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(3600)

    CONTENDERS.update(PLANTED)
    processes.ContenderProcess.call, results.write, runner.COMPILE_WAIT_SECONDS = (
        impatient,
        then_terminate,
        0,
    )
    runner.measure_ceilings = lambda device, dtype: Ceilings(1e10, 1e11)
    main([*sys.argv[1:], "--contenders", *PLANTED])
