"""Runs code in a new process that has imported torch already, but nothing of ours."""

import multiprocessing
import os
import sys
import tempfile
import textwrap
from pathlib import Path


def _run(code, variables, log):
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    assert "opforge" not in sys.modules
    with open(log, "a") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    exec(code, {"__name__": "__main__"})


def run_forked(code, status=0, **environment):
    """Stands in for `run_python`, unless a test is about how Python or torch starts or ends."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    multiprocessing.set_forkserver_preload(["torch"])
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        process = context.Process(target=_run, args=(textwrap.dedent(code), variables, log))
        process.start()
        process.join(900)
        process.kill()
        output = log.read_text()
    assert process.exitcode == status, output
    return output
