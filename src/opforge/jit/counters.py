"""Makes code count the instructions that it executes, for a target that `is_counted`.

A count has no noise, so it compares pieces of work that differ by less than two timings of the same
piece would. All threads share one counter, so only one may run at a time.
"""

import ctypes
import re

NAME = "opforge_instructions"
executed = ctypes.c_int64()

_FREE = re.compile(r" = (phi|bitcast|getelementptr|alloca) ")  # these seldom become instructions
_ENDS_BLOCK = re.compile(r"  (br|ret|switch|unreachable)\b")


def with_counters(source: str) -> str:
    """Returns LLVM IR in which each basic block adds its length to the counter."""
    lines = []
    length = 0
    for number, line in enumerate(source.splitlines()):
        length += line.startswith("  ") and not _FREE.search(line)
        if _ENDS_BLOCK.match(line):
            lines += [
                f"%before.{number} = load i64, ptr @{NAME}",
                f"%after.{number} = add i64 %before.{number}, {length}",
                f"store i64 %after.{number}, ptr @{NAME}",
            ]
            length = 0
        lines.append(line)
    return "\n".join([*lines, f"@{NAME} = external global i64"])
