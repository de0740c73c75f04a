"""Cuts a kernel down to its control flow, its synchronisation and its traffic to global memory.

Which work a block takes, and which addresses it touches, depend on few of a kernel's instructions.
Each run of the others becomes one `omitted` statement, which counts them and their tensor FLOPs.
"""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from emulator import ptx

# Their results are the tensors' values, as is all that is computed from those.
_MAKES_DATA = re.compile(r"(mma|wgmma|ldmatrix|movmatrix|ex2)\.|.*\.b?f16")
_ON_CHIP = re.compile(r"(ld|st)\.(.*\.)?(shared|local|param)\b|(ld|st)matrix")
_HAS_EFFECT = frozenset({
    "atom", "bar", "barrier", "bra", "call", "cp", "exit", "ld", "mbarrier", "red", "ret", "st",
    "tensormap", "trap",
})  # fmt: skip
_TENSOR_CORE = re.compile(r"(?P<group>wg)?mma\..*\.m(?P<m>\d+)n(?P<n>\d+)k(?P<k>\d+)\.")


def of(body: ptx.Body) -> ptx.Body:
    kept = _needed(body.statements, set(body.registers))
    targets = set(body.labels.values())
    statements: list[ptx.Statement] = []
    moved: dict[int, int] = {}
    run: list[ptx.Statement] = []

    def end_run() -> None:
        if run:
            statements.append(_omitted(run))
            run.clear()

    for index, statement in enumerate(body.statements):
        is_conditional_work = bool(statement.guard and _flops(statement))
        if index in targets or index in kept or is_conditional_work:
            end_run()
        moved[index] = len(statements)
        if index in kept:
            statements.append(statement)
        elif is_conditional_work:
            statements.append(_omitted([statement])._replace(guard=statement.guard))
        else:
            run.append(statement)
    end_run()

    labels = {name: moved.get(index, len(statements)) for name, index in body.labels.items()}
    return dataclasses.replace(body, statements=statements, labels=labels)


def _needed(statements: Sequence[ptx.Statement], registers: set[str]) -> set[int]:
    """A backward slice from every effect, which stops at data. Data is left at zero."""
    writes = [_written(statement) & registers for statement in statements]
    reads = [_read(statement) & registers for statement in statements]
    data = _data(statements, reads, writes)
    writers = _by_register(writes)

    kept = {i for i, statement in enumerate(statements) if _has_effect(statement, reads[i] & data)}
    wanted = [name for i in kept for name in reads[i]]
    wanted += [s.guard.removeprefix("!") for s in statements if s.guard and _flops(s)]
    seen = set(data)
    while wanted:
        if (name := wanted.pop()) not in seen:
            seen.add(name)
            kept.update(writers[name])
            wanted += [source for i in writers[name] for source in reads[i]]
    return kept


def _data(
    statements: Sequence[ptx.Statement], reads: Sequence[set[str]], writes: Sequence[set[str]]
) -> set[str]:
    readers = _by_register(reads)
    data: set[str] = set()
    found = [i for i, statement in enumerate(statements) if _MAKES_DATA.match(statement.opcode)]
    while found:
        for name in writes[found.pop()] - data:
            data.add(name)
            found += readers[name]
    return data


def _has_effect(statement: ptx.Statement, data_read: set[str]) -> bool:
    """A store on the chip may be passing on a job, unless it stores data."""
    if _ON_CHIP.match(statement.opcode):
        return statement.opcode.startswith("st.") and not data_read
    return statement.opcode.partition(".")[0] in _HAS_EFFECT or "tensormap::" in statement.opcode


def _has_result(statement: ptx.Statement) -> bool:
    if statement.opcode.startswith("bar"):
        return ".red." in statement.opcode
    return bool(statement.operands) and not statement.operands[0].is_address


def _written(statement: ptx.Statement) -> set[str]:
    is_argument = statement.opcode.startswith("st.param")  # which is a register here
    return set(statement.operands[0].terms) if is_argument or _has_result(statement) else set()


def _read(statement: ptx.Statement) -> set[str]:
    sources = statement.operands[_has_result(statement) :]
    terms = [statement.guard or "", *(term for operand in sources for term in operand.terms)]
    return {term.removeprefix("!") for term in terms}


def _by_register(uses: Iterable[set[str]]) -> defaultdict[str, list[int]]:
    statements = defaultdict(list)
    for index, names in enumerate(uses):
        for name in names:
            statements[name].append(index)
    return statements


def _flops(statement: ptx.Statement) -> int:
    """For one warp."""
    if not (shape := _TENSOR_CORE.match(statement.opcode)):
        return 0
    return 2 * int(shape["m"]) * int(shape["n"]) * int(shape["k"]) // (4 if shape["group"] else 1)


def _omitted(run: Sequence[ptx.Statement]) -> ptx.Statement:
    operands = (ptx.Operand((str(count),)) for count in (len(run), sum(map(_flops, run))))
    return ptx.Statement("omitted", tuple(operands), None, run[0].line, run[0].origin)
