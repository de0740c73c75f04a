"""Each way to install gives a working command, away from the checkout and with nothing compiled."""

import sys

import pytest

from packattn.backends.cuda import compiler
from tests.installs import copy_repository, install, run


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they are now, committed in a new repository."""
    copy = copy_repository(tmp_path_factory.mktemp("repository"))
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in ["init"], ["add", "."], ["commit", "-m", "Copy"]:
        run(*git, *step, cwd=copy)
    return copy


@pytest.mark.parametrize(
    "source", ["sdist", *(pytest.param(name, marks=pytest.mark.slow) for name in ("wheel", "git"))]
)
def test_an_installed_package_checks_and_benchmarks(repository, tmp_path, source):
    requirement, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if source != "git":
        build = "-m", "build", "--no-isolation", f"--{source}", "--outdir", tmp_path / "dist"
        run(sys.executable, *build, cwd=repository, PACKATTN_BUILD_CUDA="0")
        (requirement,) = (tmp_path / "dist").iterdir()
    install(requirement, site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "packattn"}
    assert not list(site.rglob("*.so"))

    def installed(*command):
        return run(sys.executable, *command, cwd=tmp_path, PYTHONPATH=str(site))

    show = f"import {compiler.__name__} as c; print(c.SOURCES, c.sources_digest())"
    assert installed("-c", show).split() == [str(site / "packattn/csrc"), compiler.sources_digest()]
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
