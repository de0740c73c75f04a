"""Building the extension from an installed wheel, and each way in which a build cannot work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from emulator import extension as emulated
from packattn.backends.cuda import compiler, extension
from packattn.backends.cuda.compiler import BuildError, Nvcc
from tests.installs import ROOT, copy_repository, install, run
from tests.skips import needs

BUILD = sys.executable, "-m", extension.__name__
STATE = """
from packattn.backends.cuda import extension as e
print(e.why_missing() or f"{e.load().SOURCE_DIGEST} {e.load().ARCHS}")
"""
# Stands in for nvcc. It hands over the checkout's object files, which take minutes to make.
REPLAY = """#!/bin/sh
case " $* " in *" -c "*digest.cpp*) ;; *" -c "*)
    for last; do :; done
    echo "$last" >>"{log}"; echo "$last:" >"$last.d"; exec cp "{objects}/$last" "$last"
esac
exec "{nvcc}" -L"{nvcc.parent.parent}/lib" "$@"
"""


@pytest.fixture(scope="module")
def wheel_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return install(copy_repository(folder / "repository"), folder / "site")


@pytest.fixture
def user(wheel_site, tmp_path):
    """The environment of someone who has installed the wheel, and has an empty cache."""
    site = shutil.copytree(wheel_site, tmp_path / "site")
    return {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}


def test_ranks_build_an_installed_wheel_once_and_find_it_without_nvcc(user, tmp_path):
    objects, nvcc, log = emulated.objects(), compiler.require_nvcc(), tmp_path / "compiled"
    replay = tmp_path / "toolkit/bin/nvcc"
    replay.parent.mkdir(parents=True)
    replay.write_text(REPLAY.format(log=log, objects=objects[0].parent, nvcc=nvcc.path))
    replay.chmod(0o755)
    with_nvcc = user | {"CUDA_HOME": str(tmp_path / "toolkit"), "PACKATTN_CUDA_ARCHS": ""}
    without_nvcc = with_nvcc | {"CUDA_HOME": os.devnull}

    def state():
        return run(sys.executable, "-c", STATE, cwd=tmp_path, **without_nvcc).strip()

    options = {"cwd": tmp_path, "env": os.environ | with_nvcc, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([*BUILD, "sm_90"], text=True, **options) for _ in range(3)]
    (path,) = {rank.communicate()[0].strip() for rank in ranks}
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert Path(path).is_relative_to(tmp_path / "cache")
    assert sorted(log.read_text().split()) == sorted({o.name for o in objects} - {"digest.o"})
    # The digest is the checkout's, so the wheel has every source, and no path or arch counts.
    assert state() == f"{compiler.kernels_digest(nvcc)} 90"
    assert run(*BUILD, "sm_90", cwd=tmp_path, **without_nvcc).strip() == path

    another_gpu = f"from {extension.__name__} import *; load(); build('sm_86'){STATE}"
    shown = run(sys.executable, "-c", another_gpu, cwd=tmp_path, **with_nvcc)
    assert shown.strip() == f"{compiler.kernels_digest(nvcc)} 80 90"

    shutil.copy(path, tmp_path / "site/packattn/_C.so")
    with (tmp_path / "site/packattn/csrc/ptx/mma.cuh").open("a") as source:
        source.write("\n")
    assert "_C.so was built from other sources" in state()


@pytest.mark.slow
def test_an_installed_wheel_compiles_its_own_sources(user, tmp_path):
    needs("g++", "nvcc")
    run(*BUILD, "sm_90", cwd=tmp_path, **user, PACKATTN_CUDA_ARCHS="")
    digest = compiler.kernels_digest(compiler.require_nvcc())
    assert run(sys.executable, "-c", STATE, cwd=tmp_path, **user).strip() == f"{digest} 90"


def test_an_install_without_the_kernels_says_how_to_add_them(user, tmp_path):
    assert "not built. `packattn tune` builds" in run(
        sys.executable, "-c", STATE, cwd=tmp_path, **user
    )
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def nothing_built(monkeypatch, tmp_path):
    needs("g++", "nvcc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "PACKAGE", tmp_path)
    yield
    extension.load.cache_clear()
    extension.why_missing.cache_clear()


@pytest.mark.parametrize(
    ("arch", "settings", "message"),
    [
        ("sm_75", {}, "not 'sm_75'"),
        ("gfx942", {}, "not 'gfx942'"),
        ("sm_90", {"CUDA_HOME": os.devnull}, "has no bin/nvcc"),
        ("sm_90", {"PACKATTN_CUDA_ARCHS": "75"}, "PACKATTN_CUDA_ARCHS names '75'"),
        ("sm_90", {"PACKATTN_CUDA_ARCHS": "9.0"}, "PACKATTN_CUDA_ARCHS names '9.0'"),
        ("sm_90", {"CXX": "no-such-c++"}, "no-such-c.., is missing"),
        ("sm_90", {"MAX_JOBS": "many"}, "MAX_JOBS must be a whole number"),
        ("sm_90", {"XDG_CACHE_HOME": os.devnull}, "cannot build in .* XDG_CACHE_HOME"),
    ],
)
def test_a_build_that_cannot_work_says_why(nothing_built, monkeypatch, arch, settings, message):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BuildError, match=message):
        extension.build(arch)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"PACKATTN_BUILD_CUDA": "yes"}, "PACKATTN_BUILD_CUDA must be 0 or 1"),
        ({"CUDA_HOME": os.devnull}, "has no bin/nvcc"),
    ],
)
def test_an_install_that_cannot_build_says_why(tmp_path, settings, message):
    needs("nvcc")
    done = subprocess.run(
        [sys.executable, "setup.py", "build_ext", f"--build-lib={tmp_path}"],
        cwd=ROOT,
        env=os.environ | {"PACKATTN_BUILD_CUDA": "1"} | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert message in done.stderr


def test_an_old_nvcc_makes_no_code_for_sm_90(monkeypatch, capsys):
    monkeypatch.delenv("PACKATTN_CUDA_ARCHS", raising=False)
    old = Nvcc(Path("nvcc"), "12.4.131", [80, 86, 89, 90])
    assert compiler.choose_archs(old._replace(version="12.8.61")) == {80, 90}
    assert compiler.choose_archs(old) == {80}
    assert "Leaving out sm_90" in capsys.readouterr().err
    with pytest.raises(BuildError, match=r"need nvcc 12\.8 or later.* is 12\.4\.131"):
        compiler.choose_archs(old, {90})


def test_the_digest_follows_the_flags_and_the_compilers_version(monkeypatch):
    nvcc = Nvcc(Path("nvcc"), "13.0.88", [80, 90])
    digest, flags = compiler.kernels_digest(nvcc), compiler._flags
    assert compiler.kernels_digest(Nvcc(Path("elsewhere"), "13.0.88", [80])) == digest
    assert compiler.kernels_digest(nvcc._replace(version="13.3.1")) != digest
    monkeypatch.setattr(compiler, "_flags", lambda *given: [*flags(*given), "--use_fast_math"])
    assert compiler.kernels_digest(nvcc) != digest
