"""nvdisasm's text by our own decoder, which answers before nvdisasm has even started."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator

from warploom import elf, sass
from warploom.listing.line_tables import ptx_lines
from warploom.listing.ptx import read_ptx
from warploom.listing.sass import PTX_SECTION

_TARGET = re.compile(
    r"((?:@\S+ )?(?:BRA|BSSY|CALL\.REL|RET\.REL|LEPC|WARPSYNC\.COLL).* )(0x[0-9a-f]+)"
)
_UNLIKE_NVDISASM = re.compile(r"(?:@\S+ )?(?:BRX|JM[PX]|\S+\.BITS\()")
_FUNCTION, _ENTRY = 2, 0x10


def decode_quickly(cubin: bytes, target: str, ptx: str) -> str | None:
    """The text of a cubin that was just made, from `ptx` if that is not empty.

    There is none if a word is unknown, or if only the cubin's tables can explain an instruction.
    """
    file = elf.read(cubin)
    table = file.find(".symtab")
    if target not in sass.TARGETS or table is None:
        return None
    if any(each.size for each in file.sections if re.match(r"\.rela?\.text", each.name)):
        return None
    symbols = elf.read_symbols(file, table)
    places = _Places(ptx, ptx_lines(file, symbols) if ptx else {})
    lines: list[str] = []
    for index, section in enumerate(file.sections):
        if section.name.startswith(".text."):
            decoded = sass.decode(section.data, target)
            if any(not each.text or _UNLIKE_NVDISASM.match(each.text) for each in decoded):
                return None
            own = (
                each for each in symbols if each.section == index and each.info & 15 == _FUNCTION
            )
            lines.append(f'\t.section\t{section.name},"ax",@progbits')
            lines += _section(index, decoded, {each.value: each for each in own}, places)
    return "\n".join(lines)


class _Places:
    """The source of an instruction is that of its line of PTX."""

    def __init__(self, ptx: str, lines: dict[tuple[int, int], int]) -> None:
        self.lines = lines
        self.instructions = [line for line in read_ptx(ptx, clean=False).lines if line.opcode]

    def comments(self, section: int, offset: int) -> Iterator[str]:
        if number := self.lines.get((section, offset)):
            place = bisect_left(self.instructions, number, key=lambda line: line.ptx_line)
            for line in self.instructions[place : place + 1]:
                yield from (f'\t//## File "{each.file}", line {each.line}' for each in line.frames)
            yield f'\t//## File "{PTX_SECTION}", line {number}'


def _section(
    index: int, decoded: list[sass.Decoded], functions: dict[int, elf.Symbol], places: _Places
) -> Iterator[str]:
    branches = {each.offset: _TARGET.fullmatch(each.text or "") for each in decoded}
    labels: dict[int, str] = {}
    texts = []
    for each in decoded:
        if found := branches[each.offset]:
            target = int(found[2], 16)
            is_call = target in functions and re.search("CALL|RET", found[1])
            name = (
                functions[target].name if is_call else labels.setdefault(target, f".L_x_{target}")
            )
        texts.append(f"{found[1]}`({name})" if found else each.text)
    for (offset, _, _, word), text in zip(decoded, texts, strict=True):
        if function := functions.get(offset):
            yield f"        .type           {function.name},@function"
            if function.other & _ENTRY:
                yield f'        .other          {function.name},@"STO_CUDA_ENTRY"'
            yield f"{function.name}:"
        if offset in labels:
            yield f"{labels[offset]}:"
        yield from places.comments(index, offset)
        yield f"        /*{offset:04x}*/    {text} ;  /* {word % 2**64:#018x} */"
        yield f"        /* {word >> 64:#018x} */"
