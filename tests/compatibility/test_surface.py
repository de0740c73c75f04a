"""A program written against a release's public names or flags keeps working."""

import json

import pytest

import packattn
import packattn.cli.pack
import packattn.hf
import packattn.packing
from tests.compatibility import surface

# Known differences. Each is the default of a time budget, so a command line still runs as it did.
ACCEPTED = {
    "0.1.0": {
        "bench --seconds: the default was 1.5, and is None",  # None is 1.5 on a CPU and 4 on a GPU
        "tune --time-limit: the default was 900.0, and is 180.0",  # of each trial; see --budget
    }
}


@pytest.fixture(scope="module")
def present():
    return surface.describe()


def test_nothing_that_was_released_is_broken(release, present):
    released = json.loads((release / "surface.json").read_text())
    assert set(surface.breaks(released, present)) == ACCEPTED.get(release.name, set())


def with_arguments(change):
    """Plants a change in the arguments of `packattn pack`."""

    def plant(patch):
        add_arguments = packattn.cli.pack.add_arguments

        def changed(parser):
            add_arguments(parser)
            change(parser)

        patch.setattr(packattn.cli.pack, "add_arguments", changed)

    return plant


def with_flag(spelling, **fields):
    return with_arguments(lambda p: vars(p._option_string_actions[spelling]).update(fields))


def with_pool(function):
    return lambda patch: patch.setattr(packattn.packing, "pool", function)


PLANTED = {
    "packattn.packed: is gone": lambda patch: patch.setattr(
        packattn, "__all__", [name for name in packattn.__all__ if name != "packed"]
    ),
    "Layout.lengths: is gone": lambda patch: patch.delattr(packattn.Layout, "lengths"),
    "Layout.lengths: was attribute": lambda patch: patch.setattr(
        packattn.Layout, "lengths", lambda self: None
    ),
    "PackedStream.lost_tokens: is gone": lambda patch: patch.setattr(
        packattn.packing.PackedStream, "__init__", lambda *args, **kwargs: None
    ),
    "verify().module: is gone": lambda patch: patch.delattr(
        type(surface.instances()["packattn.verify()"]), "module"
    ),
    "is not a ValueError": lambda patch: patch.setattr(
        packattn.hf, "UnsupportedError", type("UnsupportedError", (RuntimeError,), {})
    ),
    "by position": with_pool(lambda seq_idx, values, how, *, documents=None: None),
    "has no parameter documents": with_pool(lambda values, seq_idx, how, *, count=None: None),
    "does not take values by keyword": with_pool(
        lambda values, /, seq_idx, how, *, documents=None: None
    ),
    "the default of documents": with_pool(lambda values, seq_idx, how, *, documents=1: None),
    "requires a new parameter": with_pool(lambda values, seq_idx, how, dim, documents=None: None),
    "takes no variadic keyword": lambda patch: patch.setattr(
        "packattn.parallel.attention", lambda q, k, v, split: None
    ),
    "pack --seed: is gone": with_flag("--seed", option_strings=["--shuffle"]),
    "pack --seed: the default was 0": with_flag("--seed", default=1),
    "pack --seed: is required": with_flag("--seed", required=True),
    "pack --seed: does not parse '3' as 3": with_flag("--seed", nargs="+"),
    "pack --overlong: does not parse 'drop'": with_flag("--overlong", choices=["error"]),
    "pack --new: is new, and required": with_arguments(
        lambda parser: parser.add_argument("--new", required=True)
    ),
}


@pytest.mark.parametrize(("message", "plant"), PLANTED.items(), ids=PLANTED)
def test_a_planted_break_is_found(present, monkeypatch, message, plant):
    plant(monkeypatch)
    assert message in "\n".join(surface.breaks(present, surface.describe()))


def test_a_renamed_op_argument_or_variable_is_found(present):
    renamed = json.dumps(present).replace("float scale", "float factor").replace("MAX_JOBS", "JOBS")
    found = {line.split(": ")[0] for line in surface.breaks(present, json.loads(renamed))}
    assert found == {"MAX_JOBS", "packattn::flash_attn_forward", "packattn::flash_attn_backward"}


def test_additions_break_nothing(present, monkeypatch):
    def add_flags(parser):
        parser.add_argument("--new")
        capacity = parser._option_string_actions["--capacity"]
        capacity.option_strings.insert(0, "--pack-tokens")
        parser._option_string_actions["--pack-tokens"] = capacity

    with_arguments(add_flags)(monkeypatch)
    with_pool(lambda values, seq_idx, how="sum", documents=None, *, along_paths=False, dim=0: None)(
        monkeypatch
    )
    monkeypatch.setattr(packattn.Layout, "tokens", property(), raising=False)
    grown = surface.describe()
    assert grown != present
    assert surface.breaks(present, grown) == []
