"""Runs a few lines of PTX as a kernel."""

import re
import struct

import torch

from emulator import EmulatedGpu, ptx
from emulator.program import Program
from emulator.targets import TARGETS

# %t is the thread, %block the block, %x and %y are the two tensors, and %s is shared memory.
# %x4, %y4 and %s4 point 4 bytes further for each thread; %x16, %y16 and %s16 point 16.
_FRAME = """\
.version 8.4
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 memory[];
.visible .entry snippet(.param .u64 x, .param .u64 y) {directives} {{
.reg .pred %p<8>, %first; .reg .b16 %h<8>; .reg .b32 %r<16>; .reg .b64 %d<8>;
.reg .b32 %t, %block, %s, %s4, %s16; .reg .b64 %x, %x4, %x16, %y, %y4, %y16;
mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; setp.eq.u32 %first, %t, 0;
ld.param.u64 %x, [x]; mad.wide.u32 %x4, %t, 4, %x; mad.wide.u32 %x16, %t, 16, %x;
ld.param.u64 %y, [y]; mad.wide.u32 %y4, %t, 4, %y; mad.wide.u32 %y16, %t, 16, %y;
mov.u32 %s, memory; mad.lo.u32 %s4, %t, 4, %s; mad.lo.u32 %s16, %t, 16, %s;
{body}
ret;
}}
"""


def source(body, target="sm_90a", directives=""):
    return _FRAME.format(body=body, target=target, directives=directives)


def line_of(text, body):
    """The number of the first line of the kernel that has `text`, leaving out the frame."""
    return source("@@@").split("@@@")[0].count("\n") + body[: body.index(text)].count("\n") + 1


def run(
    body, x=None, y=None, *, threads=64, blocks=1, shared=4096, registers=32, seed=0,
    arch="sm_90", allows_equal_stores=False, **frame,
):  # fmt: skip
    """By default `x` counts up from 0 and `y` is -1, in 1,024 words each. Returns `y` too."""
    x = torch.arange(1024, dtype=torch.int32) if x is None else x
    y = torch.full((1024,), -1, dtype=torch.int32) if y is None else y
    program = Program(ptx.PtxModule(source(body, **frame)).entries["snippet"], registers)
    launch = EmulatedGpu(TARGETS[arch], seed, instruction_limit=100_000).launch(
        program,
        blocks if isinstance(blocks, tuple) else (blocks, 1, 1),
        threads if isinstance(threads, tuple) else (threads, 1, 1),
        shared,
        [struct.pack("Q", tensor.data_ptr()) for tensor in (x, y)],
        [(tensor.data_ptr(), tensor.nbytes) for tensor in (x, y)],
        allows_equal_stores=allows_equal_stores,
    )
    return y, launch


def correct(body):
    """In `body`, <<right|wrong>> marks a planted bug."""
    return re.sub(r"<<(.*?)\|(.*?)>>", r"\1", body, flags=re.DOTALL)


def planted(body):
    return re.sub(r"<<(.*?)\|(.*?)>>", r"\2", body, flags=re.DOTALL)
