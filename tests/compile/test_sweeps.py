"""A seeded few of the random programs and of PyTorch's samples. `sweep.py` runs them all."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import run_python, search_path, slow
from random_programs import check


@pytest.mark.parametrize("seeds", [range(12), slow(range(24))], ids=str)
def test_random_programs(seeds):
    verdicts = Counter()
    for seed in seeds:
        torch.compiler.reset()
        verdicts[check(seed)] += 1
    assert verdicts["passed"] >= 0.8 * len(seeds), verdicts


@pytest.mark.parametrize("count", [15, slow(30)])
def test_pytorchs_own_samples(count, tmp_path):
    pytest.importorskip("expecttest")
    script = Path(__file__).with_name("sweep.py")
    report = run_python(
        script, "samples", tmp_path / "log", "--count", count, PYTHONPATH=search_path()
    )
    assert sum(map(int, re.findall(r"(\d+) .*passed, with our kernels", report))) >= count, report
