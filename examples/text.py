"""Real text for the demo, as documents of bytes."""

import ast
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def python_docstrings() -> list[bytes]:
    """Those of the standard library's top-level modules."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    nodes = (node for module in modules for node in ast.walk(ast.parse(module.read_bytes())))
    texts = (ast.get_docstring(node) for node in nodes if isinstance(node, _DOCUMENTED))
    return [text.encode(errors="replace") for text in texts if text]


def paragraphs(path: Path) -> list[bytes]:
    """Blank lines divide the documents. In a file with none, each line is a document."""
    text = b"\n".join(path.read_bytes().splitlines()).strip()
    parts = re.split(rb"\n\s*\n", text)
    return parts if len(parts) > 1 else text.splitlines()


def split_long(documents: Iterable[bytes], longest: int) -> list[bytes]:
    """Pieces of up to `longest` bytes. One byte alone has nothing to predict, and is left out."""
    pieces = (text[at : at + longest] for text in documents for at in range(0, len(text), longest))
    return [piece for piece in pieces if len(piece) > 1]
