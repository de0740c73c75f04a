"""Adds the CUDA kernels if PACKATTN_BUILD_CUDA=1. The metadata is in pyproject.toml."""

import os
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        build = runpy.run_path(str(Path(__file__).parent / "csrc" / "build.py"))
        try:
            objects = build["compile_objects"]()
            build["link"](objects, Path(self.get_ext_fullpath(extension.name)))
        except build["BuildError"] as error:
            raise CompileError(str(error)) from None


switch = os.environ.get("PACKATTN_BUILD_CUDA") or "0"
if switch == "0":
    setup()
elif switch == "1":
    setup(
        ext_modules=[Extension("packattn._C", sources=[])],
        cmdclass={"build_ext": BuildWithNinja},
        setup_requires=["ninja", "pybind11>=2.12"],
    )
else:
    raise SystemExit(f"PACKATTN_BUILD_CUDA must be 0 or 1, got {switch!r}")
