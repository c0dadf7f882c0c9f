"""An instruction of sm_75 or later on its way through the assembler."""

from __future__ import annotations

from dataclasses import dataclass

from warploom.sass.encoding.codec import Codec, Form, Reference
from warploom.sass.encoding.control import Control
from warploom.sass.encoding.fields import FILE_STARTS
from warploom.sass.encoding.words import ALWAYS, GUARD_MASK, NEGATED_GUARD
from warploom.sass.source.statements import Statement
from warploom.sass.timing.classes import TEXTURES

_PREDICATE_MOVES = {"P2R": "P", "R2P": "P", "UP2UR": "UP", "UR2UP": "UP"}
_WIDE_PRODUCTS = ("IMAD.WIDE", "IMAD.HI", "UIMAD.WIDE")
_IRREGULAR = TEXTURES | _PREDICATE_MOVES.keys()


@dataclass(slots=True, eq=False)
class Instruction:
    statement: Statement
    form: Form | None
    """Nothing for a raw word that the table does not know."""
    word: int
    """Without the control code."""
    control: Control | None
    references: tuple[Reference, ...] = ()
    reads: int = 0
    """Sets of registers, as `fields.FILE_STARTS` lays them out. The guard is kept apart."""
    writes: int = 0
    guard: int = 0
    mnemonic: str = ""

    def __post_init__(self) -> None:
        if not (form := self.form):
            return
        bits, reads, writes = self.word ^ form.base, 0, 0
        for place in form.registers:
            registers = place.registers[bits & place.mask]
            if place.reads:
                reads |= registers
            if place.writes:
                writes |= registers
        self.reads, self.writes, self.mnemonic = reads, writes, form.mnemonic
        if self.word & ALWAYS != ALWAYS:
            self.guard = form.guard.registers[self.word & ALWAYS]
        if form.mnemonic in _IRREGULAR:
            self._apply_mask(form)

    @property
    def condition(self) -> int:
        """The bits of the guard, with its negation."""
        return self.word & GUARD_MASK

    @property
    def description(self) -> str:
        return f"the {self.mnemonic} on line {self.statement.location.line}"

    def excludes(self, condition: int) -> bool:
        """Whether its guard and another never both hold."""
        own = self.condition
        return own ^ condition == NEGATED_GUARD or ALWAYS | NEGATED_GUARD in (own, condition)

    @property
    def is_wide_product(self) -> bool:
        return self.form is not None and self.form.name.startswith(_WIDE_PRODUCTS)

    def _apply_mask(self, form: Form) -> None:
        """A last operand picks the predicates to move, or the components of a texel."""
        mask = form.value(form.slots[-1], self.word) if form.key.endswith(" #") else None
        if file := _PREDICATE_MOVES.get(form.mnemonic):
            predicates = (0x7F if mask is None else mask & 0x7F) << FILE_STARTS[file]
            if form.mnemonic.endswith("P"):
                self.writes |= predicates
            else:
                self.reads |= predicates
        elif mask is not None:
            last, first = [place for place in form.registers if place.kind == "R"][:2]
            for place, count in ((first, 2), (last, 4)):
                if mask.bit_count() >= count:
                    self.writes |= place.registers[(self.word ^ form.base) & place.mask] << 1


def nop(codec: Codec, beside: Instruction, control: Control) -> Instruction:
    form, word, _ = codec.encode("NOP")
    return Instruction(beside.statement, form, word, control)
