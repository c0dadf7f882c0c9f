"""C++ symbols as people write them, by the C++ runtime's own demangler."""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache

MAX_SYMBOL = 1024
"""Longer symbols are left as they are."""


@lru_cache(maxsize=4096)
def demangle(symbol: str) -> str:
    """`_Z5saxpyfPf` is `saxpy(float, float*)`. What cannot be demangled comes back unchanged."""
    library = _library()
    if not (library and symbol.startswith("_Z") and len(symbol) <= MAX_SYMBOL):
        return symbol
    address = library["demangle"](symbol.encode(errors="replace"), None, None, None)
    if not address:
        return symbol
    text = ctypes.string_at(address).decode(errors="replace")
    library["free"](address)
    return text.removeprefix("void ")


def short_name(symbol: str) -> str:
    """A symbol without its parameters or return type, such as `blas::scale<float>`."""
    text = demangle(symbol).replace("(anonymous namespace)::", "")
    depth, start, stop = 0, 0, len(text)
    for place, character in enumerate(text):
        if character == "(" and not depth:
            stop = place
        elif character == " " and not depth and stop == len(text):
            start = place + 1
        elif text[place : place + 2] == "::" and not depth and stop < place:
            start, stop = place + 2, len(text)  # A function's static variable goes by its own name.
        depth += (character in "<(") - (character in ">)")
    return text[start:stop] or text


@cache
def _library() -> dict[str, ctypes._NamedFuncPointer] | None:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    functions = {"demangle": library["__cxa_demangle"], "free": library["free"]}
    functions["demangle"].restype = ctypes.c_void_p
    functions["free"].argtypes = [ctypes.c_void_p]
    return functions
