"""Installs the tracked files away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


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


def copy_repository(copy):
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    return copy


def install(requirement, site):
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    run(*pip, "--target", site, requirement, cwd=site.parent, PACKATTN_BUILD_CUDA="0")
    return site
