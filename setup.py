"""Ships the CUDA sources, and compiles them if PACKATTN_BUILD_CUDA=1. See also pyproject.toml."""

import os
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            copy = Path(self.build_lib, "packattn", "csrc")
            shutil.rmtree(copy, ignore_errors=True)  # a file of an earlier build would be compiled
            shutil.copytree("csrc", copy, ignore=shutil.ignore_patterns("__pycache__"))


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        compiler = SimpleNamespace(**runpy.run_path("packattn/backends/cuda/compiler.py"))
        try:
            nvcc = compiler.require_nvcc()
            objects = compiler.compile_objects(nvcc, compiler.choose_archs(nvcc))
            compiler.link(nvcc, objects, Path(self.get_ext_fullpath(extension.name)))
        except compiler.BuildError as error:
            raise CompileError(str(error)) from None


switch = os.environ.get("PACKATTN_BUILD_CUDA") or "0"
if switch not in ("0", "1"):
    raise SystemExit(f"PACKATTN_BUILD_CUDA must be 0 or 1, got {switch!r}")
setup(
    ext_modules=[Extension("packattn._C", sources=[])] if switch == "1" else [],
    cmdclass={"build_py": BuildWithSources, "build_ext": BuildWithNinja},
)
