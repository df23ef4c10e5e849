"""Installs the package outside the checkout, in each way that users do, and runs it there."""

import shutil
import sys

import pytest
from support import ROOT, run, run_python

pytestmark = [pytest.mark.compiles, pytest.mark.host]

# These tests are about packaging. Only one builds the C++ kernels, quickly, by the route that can
# lose the most files. The CUDA kernels are built elsewhere.
QUICK = {"GPM_FAST_BUILD_CUDA": "0", "GPM_FAST_CXXFLAGS": "-O1"}
NO_COMPILER = {"CC": "no-such-compiler", "CXX": "no-such-compiler", "GPM_FAST_BUILD_CUDA": "0"}
PIP = (sys.executable, "-m", "pip")


@pytest.fixture
def source(tmp_path):
    """A repository with the checkout's files, as they now are."""
    copy = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "*.build-error", "__pyc*")
    shutil.copytree(ROOT, copy, ignore=ignored)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "source"]):
        run(*git, *command)
    return copy


def install(requirement, tmp_path, **env):
    """Returns a function that runs the installed `gpm-fast`. Dependencies are the tests' own."""
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--no-cache-dir", "--target", site, requirement, **env)
    where = run_python("-c", "import gpm_fast as g; print(g.__file__)", cwd=site)
    assert where.stdout.startswith(str(site))

    def command(*words):
        return run(site / "bin/gpm-fast", *words, cwd=tmp_path, PYTHONPATH=str(site)).stdout

    return command


def test_a_wheel_built_from_the_sdist_runs_the_demo(source, tmp_path):
    run_python("-m", "build", "--outdir", tmp_path / "dist", source, **QUICK)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    assert "Backend: cpu (fused C++" in install(wheel, tmp_path)("demo", "--epochs", 1)


def test_a_git_url_installs_without_a_compiler_and_says_what_is_missing(source, tmp_path):
    command = install(f"git+{source.as_uri()}", tmp_path, **NO_COMPILER)
    [line] = [line for line in command("info").splitlines() if line.startswith("  cpu ")][:1]
    assert "not built" in line
    assert "no-such-compiler" in line
    assert "Backend: torch" in command("demo", "--epochs", 1)


def test_the_build_that_make_asks_for_fails_without_a_compiler(source, tmp_path):
    command = (*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    done = run(*command, check=False, GPM_FAST_REQUIRE_NATIVE="1", **NO_COMPILER)
    assert done.returncode
    assert "no-such-compiler" in done.stdout + done.stderr
