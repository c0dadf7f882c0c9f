"""A Fermi kernel's statements to its code."""

from __future__ import annotations

from warploom.sass.architectures import BLOCK_BARRIERS
from warploom.sass.errors import Notice, Refusal
from warploom.sass.fermi.encoder import encode
from warploom.sass.fermi.operands import WORD_BYTES
from warploom.sass.source.program import Draft
from warploom.sass.source.statements import Statement, new_label, raw_bytes


def assemble_kernel(draft: Draft) -> list[Notice]:
    """Completes `draft.kernel`. The first pass finds the labels, and the second encodes."""
    kernel, code = draft.kernel, bytearray()
    placed: list[tuple[int, Statement]] = []
    for statement in draft.body:
        try:
            if statement.text[0] == "!":
                code += _directive(statement.text, len(code), kernel.labels)
            else:
                placed.append((len(code), statement))
                code += bytes(WORD_BYTES)
        except Refusal as refusal:
            raise statement.error(refusal) from None
        kernel.lines += [statement.location.line] * (len(code) // WORD_BYTES - len(kernel.lines))
    for offset, statement in placed:
        try:
            word = encode(statement.text, offset, kernel.labels)
        except Refusal as refusal:
            raise statement.error(refusal) from None
        code[offset : offset + WORD_BYTES] = word.bits.to_bytes(WORD_BYTES, "little")
        kernel.registers = max(kernel.registers, word.registers)
        kernel.barriers = max(kernel.barriers, word.barriers)
    kernel.code = bytes(code)
    problem = f"{kernel.name} has {kernel.barriers} barriers, and the chip has {BLOCK_BARRIERS}"
    return [Notice(problem, draft.location)] if kernel.barriers > BLOCK_BARRIERS else []


def _directive(text: str, offset: int, labels: dict[str, int]) -> bytes:
    name, *arguments = text.split()
    if name.lower() == "!label":
        labels[new_label(arguments, labels)] = offset
        return b""
    if name.lower() == "!align":
        if arguments not in (["0"], ["8"]):
            raise Refusal("on Fermi, write !Align 0 or !Align 8")
        needs_gap = (offset % 16 == 8) == (arguments == ["0"])
        return encode("NOP").bits.to_bytes(WORD_BYTES, "little") * needs_gap
    return raw_bytes(arguments, (1, 2))
