"""Describes packattn's public surface as JSON, and finds what would break a program written for an
earlier description. Additions break nothing."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import re
from inspect import Parameter
from pathlib import Path
from unittest import mock

import torch

import packattn
import packattn.cli

MODULES = ("", ".compat", ".hf", ".packing", ".parallel", ".sdpa")
_PROTOCOLS = ("__bool__", "__getitem__", "__iter__", "__len__")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# Where a documented environment variable may be read.
_SOURCES = ("setup.py", "csrc", "emulator", "packattn", "tests/packing", "tools")


def describe():
    return {
        "names": names(),
        "bases": bases(),
        "flags": flags(),
        "environment": environment(),
        "ops": ops(),
    }


def names():
    """Each public name and member: its signature if it is called, and otherwise "attribute"."""
    found = {"packattn.__version__": "attribute"}
    examples = instances()
    for name, value in _exported().items():
        found[name] = _signature(value)
        if inspect.isclass(value):
            found |= _members(name, value, examples.pop(name, None))
    for name, instance in examples.items():  # of types that have no public name
        found |= _members(name, type(instance), instance)
    return found


def bases():
    """The classes of other libraries that each public class extends, for `except` and the like."""
    found = {
        name: [base.__name__ for base in value.__mro__[:-1] if not _is_ours(base)]
        for name, value in _exported().items()
        if inspect.isclass(value)
    }
    return {name: foreign for name, foreign in found.items() if foreign}


def flags():
    """Each argument of each command, by spelling. Positional arguments go by their place."""
    found = {}
    for command in packattn.cli.COMMANDS:
        parser, places = _parser(command), iter(range(1, 100))
        for action in parser._actions:
            if "--help" not in action.option_strings:
                for spelling in action.option_strings or [f"<{next(places)}>"]:
                    found[f"{command} {spelling}"] = _flag(parser, action, spelling)
    return found


def environment():
    """The environment variables that the docs name and the source reads."""
    root = Path(packattn.__file__).parents[1]
    docs = "".join(page.read_text() for page in [root / "README.md", *root.glob("docs/*.md")])
    files = [file for name in _SOURCES for file in [root / name, *(root / name).rglob("*.py")]]
    source = "".join(file.read_text() for file in files if file.is_file())
    read = re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"', source)
    return sorted(set(read) & set(re.findall(r"\w+", docs)))


def ops():
    schemas = torch._C._jit_get_all_schemas()
    return {each.name: str(each) for each in schemas if each.name.startswith("packattn::")}


def breaks(released, present):
    """One line for each difference between two descriptions that would break a caller."""
    found = [
        f"{name}: is no longer both read and documented"
        for name in released["environment"]
        if name not in present["environment"]
    ]
    rules = {"names": _name_breaks, "bases": _base_breaks, "flags": _flag_breaks, "ops": _op_breaks}
    for part, rule in rules.items():
        for name, old in released[part].items():
            problems = rule(old, present[part][name]) if name in present[part] else ["is gone"]
            found += [f"{name}: {problem}" for problem in problems]
    commands = {name.split()[0] for name in released["flags"]}
    for name, flag in present["flags"].items():
        command, spelling = name.split()
        spellings = [f"{command} {each}" for each in (spelling, *flag.get("aliases", ()))]
        is_new = command in commands and released["flags"].keys().isdisjoint(spellings)
        if is_new and flag["required"]:
            found.append(f"{name}: is new, and required")
    return found


def _name_breaks(old, new):
    if "attribute" in (old, new):
        return [] if old == new else [f"was {old}, and is {new}"]
    old, new = _parameters(old), _parameters(new)
    old_order, new_order = ([p.name for p in ps if p.kind in _POSITIONAL] for ps in (old, new))
    old_kinds, new_kinds = ({p.kind for p in ps if p.kind in _VARIADIC} for ps in (old, new))
    problems = [f"takes no {kind.description} arguments" for kind in old_kinds - new_kinds]
    kept = new_order if Parameter.VAR_POSITIONAL in old_kinds else new_order[: len(old_order)]
    if kept != old_order:
        problems.append(f"took {old_order} by position, and takes {new_order}")

    old, new = ({p.name: p for p in ps if p.kind not in _VARIADIC} for ps in (old, new))
    problems += [f"has no parameter {name}" for name in old if name not in new]
    for name, now in new.items():
        before = old.get(name)
        if before is None:
            if now.default is Parameter.empty:
                problems.append(f"requires a new parameter, {name}")
        elif now.kind is Parameter.POSITIONAL_ONLY and now.kind is not before.kind:
            problems.append(f"does not take {name} by keyword")
        elif before.default is not Parameter.empty and now.default != before.default:
            problems.append(f"the default of {name} was {before.default!r}")
    return problems


def _base_breaks(old, new):
    """Only the nearest base is packattn's choice. The rest are that library's."""
    return [] if old[0] in new else [f"is not a {old[0]}"]


def _flag_breaks(old, new):
    problems = [
        f"does not parse {words!r} as {value!r}"
        for words, value in old["parses"].items()
        if new["parses"].get(words) != value
    ]
    if new["required"] and not old["required"]:
        problems.append("is required")
    elif not old["required"] and new["default"] != old["default"]:
        problems.append(f"the default was {old['default']!r}, and is {new['default']!r}")
    return problems


def _op_breaks(old, new):
    """An exported program stores an op's arguments by name, so names count as well as order."""
    compatible = torch._C.parse_schema(new).is_backward_compatible_with(torch._C.parse_schema(old))
    return [] if compatible else [f"was {old}, and is {new}"]


def _exported():
    modules = [importlib.import_module(f"packattn{name}") for name in MODULES]
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def instances():
    """An attribute that `__init__` sets shows only on an instance."""
    from packattn import packing, parallel

    class Embedder(torch.nn.Embedding):
        def forward(self, input_ids, **_):
            return super().forward(input_ids)

    report = packattn.verify(Embedder(64, 4))
    with mock.patch.multiple(torch.distributed, get_world_size=lambda _: 1, get_rank=lambda _: 0):
        split = parallel.SplitLayout([0, 2], 2)
    return {
        "packattn.packing.Collator": packing.Collator(),
        "packattn.packing.PackedBatchSampler": packing.PackedBatchSampler([2], 4),
        "packattn.packing.PackedStream": packing.PackedStream([], 4),
        "packattn.packing.Packs": packing.pack([2], 4),
        "packattn.packing.StepLoss": packing.StepLoss([packing.Collator()([[1, 2]])]),
        "packattn.parallel.SplitLayout": split,
        "packattn.verify()": report,
        "packattn.verify().findings[0]": report.findings[0],
    }


def _members(prefix, kind, instance):
    """Those that packattn defines. What a class inherits from another library is that library's."""
    defined = {name for base in kind.__mro__ if _is_ours(base) for name in vars(base)}
    found = {}
    for name in sorted(defined | set(getattr(instance, "__dict__", ()))):
        if not name.startswith("_") or name in ("__call__", *_PROTOCOLS):
            value = getattr(kind, name, None)
            is_method = inspect.isroutine(value) and callable(value) and name not in _PROTOCOLS
            found[f"{prefix}.{name}"] = _signature(value) if is_method else "attribute"
    return found


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "packattn"


def _signature(function):
    if inspect.isclass(function) and issubclass(function, Exception):
        function = function.__init__
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=Parameter.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def _parameters(signature):
    return list(inspect.signature(eval(f"lambda {signature[1:-1]}: None", {})).parameters.values())


def _parser(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"packattn.cli.{command}").add_arguments(parser)
    return parser


def _flag(parser, action, spelling):
    """What the parser makes of the argument, found by parsing samples of it."""
    required = {each: [*each.option_strings[:1], "3"] for each in parser._actions if each.required}

    def parse(words):
        line = [word for sample in (required | {action: words}).values() for word in sample]
        with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SystemExit):
            value = getattr(parser.parse_args(line), action.dest)
            return json.loads(json.dumps(value, default=str))
        return SystemExit

    def accepted(samples):
        flag = [spelling] if action.option_strings else []
        parsed = {sample: parse([*flag, *sample.split()]) for sample in samples}
        return {sample: value for sample, value in parsed.items() if value is not SystemExit}

    choices = [str(choice) for choice in action.choices or ()]
    # "cpu" stands for any text, since --device takes it too.
    parses = accepted(choices or ["cpu"]) or accepted(["3", "0", "0.5", "-1"])
    parses |= accepted(["", *(f"{word} {word}" for word in list(parses)[:1])])
    flag = {"required": action.required, "parses": parses}
    if not action.required:
        flag["default"] = parse([])
    if aliases := [each for each in action.option_strings if each != spelling]:
        flag["aliases"] = aliases
    return flag
