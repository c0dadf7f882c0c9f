"""What an ELF file holds, and the shapes of its headers."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from struct import Struct

from warploom.errors import WarploomError

MAX_BYTES = 256 * 2**20
"""For a file."""
MAGIC = b"\x7fELF"
FILE_HEADER = {32: Struct("<4s5B7xHHIIIIIHHHHHH"), 64: Struct("<4s5B7xHHIQQQIHHHHHH")}
SECTION_HEADER = {32: Struct("<10I"), 64: Struct("<IIQQQQIIQQ")}
SEGMENT_HEADER = {32: Struct("<8I"), 64: Struct("<IIQQQQQQ")}


class ElfError(WarploomError):
    """A file is not ELF, or is damaged."""


class Kind(IntEnum):
    """The standard section types, `SHT_*`."""

    NULL = 0
    PROGBITS = 1
    SYMTAB = 2
    STRTAB = 3
    RELA = 4
    HASH = 5
    DYNAMIC = 6
    NOTE = 7
    NOBITS = 8
    REL = 9
    DYNSYM = 11


class Flag(IntEnum):
    """The standard section flags, `SHF_*`."""

    WRITE = 1
    ALLOC = 2
    EXECUTE = 4
    INFO_LINK = 0x40


class SegmentKind(IntEnum):
    """The standard segment types, `PT_*`."""

    LOAD = 1
    DYNAMIC = 2
    NOTE = 4
    PHDR = 6


class Part(Enum):
    """The stretches that a file is made of."""

    FILE_HEADER = auto()
    SEGMENT_TABLE = auto()
    CONTENTS = auto()
    SECTION_TABLE = auto()


@dataclass
class Section:
    """A section. `link`, and often `info`, are the indices of others."""

    name: str = ""
    kind: int = Kind.NULL
    data: bytes = b""
    flags: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 0
    entry_size: int = 0
    address: int = 0
    reserved: int = 0
    """The size of a `NOBITS` section, which has no data."""
    offset: int = field(default=0, compare=False)
    """Where `read` found it. `write` pays this no heed."""

    @property
    def size(self) -> int:
        return self.reserved or len(self.data)


@dataclass
class Segment:
    """A program header. Its place and sizes follow from the sections, by index, that it covers."""

    kind: int
    flags: int
    """4 to read, 2 to write and 1 to execute."""
    covers: tuple[int | Part, ...] = ()
    alignment: int = 8
    address: int = 0


@dataclass
class Elf:
    """A whole file. Section 0 is the null section."""

    machine: int
    bits: int = 64
    kind: int = 2
    """1 is an object, 2 an executable and 3 a shared object."""
    flags: int = 0
    os_abi: int = 0
    abi_version: int = 0
    version: int = 1
    entry: int = 0
    sections: list[Section] = field(default_factory=lambda: [Section()])
    segments: list[Segment] = field(default_factory=list)
    names: int = 0
    """The index of the section of section names. `write` adds to it the names that it lacks."""
    order: tuple[Part, ...] = (Part.SEGMENT_TABLE, Part.CONTENTS, Part.SECTION_TABLE)
    """What follows the file header."""
    padded: bool = True
    """Whether each part starts at a multiple of its alignment."""

    def add(self, section: Section) -> int:
        """Append a section and give its index. `.shstrtab` becomes the section of names."""
        self.sections.append(section)
        if section.name == ".shstrtab":
            self.names = len(self.sections) - 1
        return len(self.sections) - 1

    def find(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def index(self, name: str) -> int:
        for index, section in enumerate(self.sections):
            if section.name == name:
                return index
        raise ElfError(f"the file has no section {name}")

    def section(self, name: str) -> Section:
        return self.sections[self.index(name)]
