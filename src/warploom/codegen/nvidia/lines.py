"""Carries the callers of inlined helpers into PTX's line information.

LLVM 22 gives `.loc` only the innermost place, and names the callers in a comment:

    .loc 2 3 5  // helper.py:3:5 @[ kernel.py:7:2 ]

ptxas wants them as directives, outermost first:

    .loc 1 7 2
    .loc 2 3 5, function_name $L__helper, inlined_at 1 7 2
"""

from __future__ import annotations

import re
from itertools import pairwise

_LOCATION = re.compile(r"\t\.loc\t(\d+) (\d+ \d+) +// (.*)")
_FRAME = re.compile(r"(.+?):(\d+)(?::(\d+))?(?: @\[ |(?: \])*$)")
_COMMENT = re.compile(r"^\s*//.*| {2,}//.*")
_NAME = "$L__helper"


def with_callers(ptx: str) -> str:
    """The PTX with `inlined_at` in place of LLVM's comments."""
    files = {
        _FRAME.findall(comment)[0][0]: int(number) for number, _, comment in _LOCATION.findall(ptx)
    }
    declared = max(map(int, re.findall(r"^\t\.file\t(\d+)", ptx, re.M)), default=0)
    ending: list[str] = []

    def place(file: str, line: str, column: str) -> str:
        if file not in files:
            files[file] = declared + len(ending) + 1
            spelt = (chr(b) if b < 127 and b != ord("\\") else f"\\{b:03o}" for b in file.encode())
            ending.append(f'\t.file\t{files[file]} "{"".join(spelt)}"')
        return f"{files[file]} {line} {column or 0}"

    lines, inlined = [], False
    for line in ptx.split("\n"):
        if found := _LOCATION.fullmatch(line):
            places = [place(*frame) for frame in reversed(_FRAME.findall(found[3]))]
            lines.append(f"\t.loc\t{places[0]}")
            for caller, callee in pairwise(places):
                lines.append(f"\t.loc\t{callee}, function_name {_NAME}, inlined_at {caller}")
                inlined = True
        elif line.startswith("\t.file\t"):
            lines.append(line)
        elif (code := _COMMENT.sub("", line)) or not line:
            lines.append(code)
    if inlined:
        text = ", ".join(map(str, b"helper\0"))
        ending.append(f"\t.section\t.debug_str\n\t{{\n{_NAME}:\n\t.b8 {text}\n\t}}")
    return "\n".join([*lines, *ending, ""])
