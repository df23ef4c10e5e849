"""Runs the CUDA kernels' tests on each of several builds of the twin, and prints their output.

The argument is JSON: a name for each run, with its module and its tests. A build may abort, so each
gets a process of its own; these are forked, so that torch is imported only once.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest

TESTS = [str(Path(__file__).with_name(f"test_cuda_{name}.py")) for name in ("kernel", "clusters")]
OPTIONS = ["-q", "-x", "-s", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler"]


def output_of(module, tests):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.dup2(writer, sys.stdout.fileno())
        os.dup2(writer, sys.stderr.fileno())
        os.environ.update(GPM_FAST_TEST_TWIN=module, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        try:
            pytest.main([*OPTIONS, *TESTS, "-k", tests])
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        output = pipe.read()
    os.waitpid(child, 0)
    return output


if __name__ == "__main__":
    for shared in ("gpm_fast", "hypothesis"):
        import_module(shared)
    print(json.dumps({name: output_of(*run) for name, run in json.loads(sys.argv[1]).items()}))
