"""Trains char_lm.py twice, with `python` and with `opforge run`. Arguments are passed on to it."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("char_lm.py")


def train(title: str, *launcher: str) -> dict[str, list[float]]:
    print(f"\n== {title}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, *launcher, str(SCRIPT), *sys.argv[1:], "--report", str(report)]
        status = subprocess.run(command).returncode
        if status or not report.exists():
            sys.exit(status)
        return json.loads(report.read_text())


def main() -> None:
    runs = {
        "stock": train("stock PyTorch"),
        "opforge": train("the same script, accelerated", "-m", "opforge", "run", "--explain"),
    }
    step = {name: statistics.median(run["seconds"]) for name, run in runs.items()}
    print(f"\n{'':8}{'first loss':>12}{'last loss':>12}{'median step':>14}")
    for name, run in runs.items():
        print(
            f"{name:8}{run['losses'][0]:12.4f}{run['losses'][-1]:12.4f}{1e3 * step[name]:11.1f} ms"
        )
    gap = max(abs(a - b) for a, b in zip(*(run["losses"] for run in runs.values()), strict=True))
    print(f"\nspeed-up: {step['stock'] / step['opforge']:.2f}x")
    print(f"largest gap between the loss curves: {gap:.1e} (masks differ, unless --dropout 0)")


if __name__ == "__main__":
    main()
