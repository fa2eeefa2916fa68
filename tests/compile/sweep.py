"""Runs PyTorch's samples or random programs through the compile back end, and counts the verdicts.

    PYTHONPATH=tests python tests/compile/sweep.py samples samples.jsonl
    PYTHONPATH=tests python tests/compile/sweep.py programs programs.jsonl --count 2000

The log has a line for each job. A later run skips the jobs that are in it, so it can be stopped at
any time. A job that crashes its process counts as failed, and the sweep goes on.
"""

import argparse
import contextlib
import gc
import io
import json
import logging
import os
import signal
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
from compiled import compiled

JOBS_PER_PROCESS = 200  # since Dynamo keeps some memory for each
MOST_CPU_SECONDS = 600  # of one job
CRASHED = "FAILED: the process crashed, or ran out of time"


class Programs:
    """Has the functions of `upstream_graphs`, for random programs."""

    @staticmethod
    def jobs(count):
        return [(seed, "programs") for seed in range(count or 2000)]

    @staticmethod
    def size_of(job):
        return 1

    @staticmethod
    def check(job):
        from random_programs import check

        torch.compiler.reset()
        try:
            return [check(job[0])]
        except Exception as error:
            return [f"FAILED: {type(error).__name__}: {str(error)[:400]}"]


def read(log):
    """Returns the latest verdicts of each job."""
    lines = map(json.loads, log.read_text().splitlines() if log.exists() else ())
    return {tuple(line["job"]): line["verdicts"] for line in lines}


def work(suite, jobs, log):
    """Logs each job as crashed before it starts, and again when it has ended."""
    with log.open("a", buffering=1) as file, contextlib.redirect_stdout(io.StringIO()):
        for job in jobs:
            print(json.dumps({"job": job, "verdicts": [CRASHED] * suite.size_of(job)}), file=file)
            signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
            start = time.process_time()
            verdicts = suite.check(job)
            seconds = round(time.process_time() - start, 2)
            print(json.dumps({"job": job, "verdicts": verdicts, "seconds": seconds}), file=file)


def run(suite, jobs, log):
    """Forks the workers, which so share the cost of PyTorch's imports."""
    torch.set_num_threads(1)
    torch._dynamo.config.run_gc_after_compile = False
    compiled(lambda x: x.sin() + 1, dynamic=True)(torch.ones(3, requires_grad=True)).sum()
    gc.freeze()
    while True:
        done = read(log)
        if not (waiting := [job for job in jobs if job not in done]):
            return
        if not (worker := os.fork()):
            try:
                work(suite, waiting[:JOBS_PER_PROCESS], log)
            finally:
                os._exit(0)
        os.waitpid(worker, 0)


def report(suite, jobs, log):
    """Prints the counts and the failures, and returns whether all jobs have passed."""
    done = read(log)
    counts = Counter()
    for job in jobs:
        for place, verdict in enumerate(done.get(job, ["not run"] * suite.size_of(job))):
            counts[job[-1], verdict.partition(":")[0]] += 1
            if verdict.startswith("FAILED"):
                print(job, place, verdict)
    for (variant, verdict), count in sorted(counts.items()):
        print(f"{count:6} {variant}: {verdict}")
    return not {verdict for _, verdict in counts} & {"FAILED", "not run"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suite", choices=["samples", "programs"])
    parser.add_argument("log", type=Path)
    parser.add_argument("--count", type=int, help="the number of programs, or of batches to choose")
    parser.add_argument("--variant", default="", help='only those with this word, as "dynamic"')
    parser.add_argument("--report", action="store_true", help="only count what the log has")
    options = parser.parse_args()
    suite = Programs
    if options.suite == "samples":
        import upstream_graphs as suite
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "PyTorch will run a graph")
    jobs = [job for job in suite.jobs(options.count) if options.variant in job[-1]]
    if not options.report:
        run(suite, jobs, options.log)
    sys.exit(not report(suite, jobs, options.log))


if __name__ == "__main__":
    main()
