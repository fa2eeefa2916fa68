"""A seeded few of the random programs and of PyTorch's samples. `sweep.py` runs them all."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import run_python, search_path
from random_programs import check

SEEDS = range(24)


def test_random_programs():
    verdicts = Counter()
    for seed in SEEDS:
        torch.compiler.reset()
        verdicts[check(seed)] += 1
    assert verdicts["passed"] >= 0.8 * len(SEEDS), verdicts


def test_pytorchs_own_samples(tmp_path):
    pytest.importorskip("expecttest")
    script = Path(__file__).with_name("sweep.py")
    report = run_python(
        script, "samples", tmp_path / "log", "--count", 30, PYTHONPATH=search_path()
    )
    assert sum(map(int, re.findall(r"(\d+) .*passed, with our kernels", report))) >= 30, report
