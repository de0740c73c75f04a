"""The executor's C interface. Each structure mirrors the one of the same name in native/."""

from __future__ import annotations

import ctypes
import struct
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from emulator import build

# value, offset, slot, operand, bits, is_negated, is_address
ENCODED_TERM = struct.Struct("QqIbB??")


class NativeSpan(ctypes.Structure):
    _fields_ = (("start", c_uint64), ("size", c_uint64))


class NativeLaunch(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("local_bytes", c_uint32),
        ("registers", c_uint32),
        ("allocation_count", c_uint32),
        ("allocations", POINTER(NativeSpan)),
        ("parameters", NativeSpan),
        ("seed", c_uint64),
        ("instruction_limit", c_uint64),
        ("copies_need_fence", c_bool),
        ("allows_equal_stores", c_bool),
        ("reached", POINTER(c_bool)),
        ("issued", POINTER(c_uint64)),
    )


class NativeMachine(ctypes.Structure):
    _fields_ = (
        ("multiprocessors", c_uint32),
        ("resident_blocks", c_uint32),
        ("cache_bytes", c_uint64),
        ("instructions_per_cycle", c_double),
        ("flops_per_cycle", c_double),
        ("bytes_per_cycle", c_double),
        ("saturating_warps", c_uint32),
    )


class NativeSchedule(ctypes.Structure):
    _fields_ = (
        ("cycles", c_double),
        ("busy_cycles", c_double),
        ("jobs", c_uint64),
        ("empty_jobs", c_uint64),
        ("dram_bytes", c_uint64),
        ("instructions", c_uint64),
        ("tensor_flops", c_uint64),
        ("bytes_requested", c_uint64),
    )


NativeCounters = c_uint64 * 6


class NativeReport(ctypes.Structure):
    _fields_ = (
        ("check", c_int),
        ("line", c_uint32),
        ("place", c_char * 128),
        ("message", c_char * 8192),
    )


@cache
def load() -> ctypes.CDLL:
    objects = build.compile_directory(Path(__file__).parent / "native")
    library = ctypes.CDLL(str(build.shared_library("executor.so", objects)))
    launch, report = POINTER(NativeLaunch), POINTER(NativeReport)
    machine, schedule = POINTER(NativeMachine), POINTER(NativeSchedule)
    signatures: tuple[tuple[Any, ...], ...] = (
        (library.create_kernel, c_void_p, c_uint32),
        (library.destroy_kernel, None, c_void_p),
        (library.append_instruction, c_bool, c_void_p, c_char_p, c_char_p, c_int, c_uint32),
        (library.launch_kernel, c_bool, c_void_p, launch, POINTER(NativeCounters), report),
        (library.simulate_kernel, c_bool, c_void_p, launch, machine, schedule, report),
    )
    for function, result, *arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return library
