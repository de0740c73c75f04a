"""Each way to install gives a working command, away from the checkout and with nothing compiled."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they are now, committed in a new repository."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in ["init"], ["add", "."], ["commit", "-m", "Copy"]:
        run(*git, *step, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_package_checks_and_benchmarks(repository, tmp_path, source):
    requirement, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if source != "git":
        build = "-m", "build", "--no-isolation", f"--{source}", "--outdir", tmp_path / "dist"
        run(sys.executable, *build, cwd=repository, PACKATTN_BUILD_CUDA="0")
        (requirement,) = (tmp_path / "dist").iterdir()
    install = "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    run(
        sys.executable,
        *install,
        "--target",
        site,
        requirement,
        cwd=tmp_path,
        PACKATTN_BUILD_CUDA="0",
    )
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "packattn"}
    assert not list(site.rglob("*.so"))

    def installed(*command):
        return run(sys.executable, *command, cwd=tmp_path, PYTHONPATH=str(site))

    assert str(site) in installed("-c", "import packattn; print(packattn.__file__)")
    assert "All checks passed" in installed(site / "bin/packattn", "check", "--device", "cpu")
    quick = (
        "--quick",
        "--device",
        "cpu",
        "--workloads",
        "sst2",
        "--tokens",
        "128",
        "--seconds",
        "0.01",
    )
    assert "packattn-torch" in installed(site / "bin/packattn", "bench", *quick)
