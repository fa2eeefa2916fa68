"""The `opforge` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TextIO

from .errors import UsageError

_CLOSED_PIPE = 141  # the status that a shell reports for a command that SIGPIPE ended


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, but got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opforge", description="Fused PyTorch operators.")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="run an unmodified program, accelerated",
        usage="opforge run [--npu [--strict]] [--explain] [--precision NAME]"
        " (SCRIPT | -m MODULE) [ARGS ...]",
    )
    run.add_argument("--npu", action="store_true", help="install the npu device and torch_npu")
    run.add_argument("--strict", action="store_true", help="with --npu, enforce the chip's limits")
    run.add_argument("--explain", action="store_true", help="print what ran where, at the end")
    run.add_argument(
        "--precision",
        choices=("highest", "high", "medium"),
        help="that of float32 products, as torch.set_float32_matmul_precision takes it",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, not a script")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")

    check = commands.add_parser("check", help="show this machine, and verify every kernel")

    tune = commands.add_parser("tune", help="measure this machine, and route calls by the results")
    tune.add_argument("--threads", type=_positive, action="append", help="default: all of torch's")
    tune.add_argument("--blank", action="store_true", help="start from no built-in verdicts")
    tune.add_argument("--verbose", action="store_true", help="print the timing of every shape")
    tune.add_argument("--reset", action="store_true", help="delete the stored profile and stop")

    bench = commands.add_parser("bench", help="time every operator beside its peers")
    bench.add_argument("pattern", nargs="?", default="", help="a regular expression for case names")
    bench.add_argument("--list", action="store_true", help="print the cases' names and stop")
    bench.add_argument("--threads", type=_positive, action="append", help="default: 1, then all")
    bench.add_argument("--rounds", type=_positive, default=3, help="turns for each contender (3)")
    bench.add_argument("--json", metavar="FILE", help="write the results")
    bench.add_argument("--chart", metavar="FILE", help="draw them (.svg or .png; needs matplotlib)")
    for command in check, bench:
        command.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser


def _run(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv, argparse.Namespace(argv=argv))
    try:
        return import_module(f".{arguments.command}", __name__).main(arguments)
    except UsageError as error:
        print(f"opforge {arguments.command}: {error}", file=sys.stderr)
        return 2


def _send(text: str, stream: TextIO) -> None:
    with suppress(ValueError):  # the program under `opforge run` has closed the stream
        print(text, end="", file=stream, flush=True)


def _has_reader(stream: TextIO) -> bool:
    """Says whether anyone reads a stream. Only a write can tell, so this adds a line break."""
    try:
        _send("\n", stream)
    except BrokenPipeError:
        return False
    return True


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. If its output is a pipe that nobody reads any more, it stops in silence."""
    output = sys.stdout
    try:
        try:
            status = _run(sys.argv[1:] if argv is None else argv)
        except SystemExit:  # as after `--help`
            _send("", output)
            raise
        _send("", output)
        return status
    except BrokenPipeError:
        if _has_reader(output):  # so the pipe was another, such as a program's socket
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())  # Python flushes again at exit
        return _CLOSED_PIPE
