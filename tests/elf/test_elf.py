"""The ELF writer against pyelftools, and the reader against the writer and damaged files."""

import io
import random
from contextlib import suppress

import pytest

from warploom import elf
from warploom.elf import Flag, Kind, Part, Section, Segment, SegmentKind

SYMBOLS = [elf.Symbol(), elf.Symbol("größe", 16, 8, 0x12, 3, 4)]
NOTES = [elf.Note("AMDGPU", 32, b"abcde"), elf.Note("X", 1, b"")]
RELOCATIONS = [elf.Relocation(8, 1, 5, -4)]


def sample(bits: int) -> elf.Elf:
    file, strings = elf.Elf(machine=224, bits=bits, kind=3, flags=0x54C), elf.Strings()
    symbols = elf.pack_symbols(SYMBOLS, strings, bits)
    file.add(Section(".shstrtab", Kind.STRTAB))
    file.add(Section(".strtab", Kind.STRTAB, strings.data))
    file.add(Section(".symtab", Kind.SYMTAB, symbols, link=2, entry_size=len(symbols) // 2))
    text = file.add(Section(".text", Kind.PROGBITS, b"code" * 6, Flag.ALLOC, alignment=256))
    bss = file.add(Section(".bss", Kind.NOBITS, flags=Flag.ALLOC, reserved=100))
    file.add(Section(".note", Kind.NOTE, elf.pack_notes(NOTES), alignment=4))
    entries = elf.pack_relocations(RELOCATIONS, bits)
    file.add(Section(".rela.text", Kind.RELA, entries, 0, 3, text, entry_size=len(entries)))
    file.segments = [
        Segment(SegmentKind.PHDR, 4, (Part.SEGMENT_TABLE,)),
        Segment(SegmentKind.LOAD, 5, (text, bss), address=0x1000),
    ]
    return file


@pytest.mark.parametrize("bits", [32, 64])
def test_another_reader_agrees(bits):
    elffile = pytest.importorskip("elftools.elf.elffile")
    theirs = elffile.ELFFile(io.BytesIO(elf.write(sample(bits))))
    text, load = theirs.get_section_by_name(".text"), theirs.get_segment(1)
    assert (theirs.elfclass, text.data(), text["sh_offset"] % 256) == (bits, b"code" * 6, 0)
    assert (load["p_offset"], load["p_filesz"], load["p_memsz"]) == (text["sh_offset"], 24, 124)
    symbol = theirs.get_section_by_name(".symtab").get_symbol(1)
    assert (symbol["st_value"], symbol["st_size"], symbol["st_shndx"]) == (16, 8, 4)
    assert next(theirs.get_section_by_name(".note").iter_notes())["n_name"] == "AMDGPU"
    entry = theirs.get_section_by_name(".rela.text").get_relocation(0)
    assert (entry["r_info_sym"], entry["r_info_type"], entry["r_addend"]) == (1, 5, -4)


@pytest.mark.parametrize("bits", [32, 64])
def test_what_is_written_reads_back(bits):
    file = sample(bits)
    again = elf.read(elf.write(file))
    assert again == file
    assert elf.read_symbols(again, again.section(".symtab")) == SYMBOLS
    assert elf.read_notes(again.section(".note")) == NOTES
    assert elf.read_relocations(again, again.section(".rela.text")) == RELOCATIONS


def test_every_truncation_is_refused():
    image = elf.write(sample(64))
    for size in range(len(image)):
        with pytest.raises(elf.ElfError):
            elf.read(image[:size])


def test_damage_gives_no_other_error():
    image, rng, survivors = elf.write(sample(64)), random.Random(1), 0
    for _ in range(1000):
        damaged = bytearray(image)
        damaged[rng.randrange(len(image))] = rng.randrange(256)
        with suppress(elf.ElfError):
            file = elf.read(bytes(damaged))
            elf.read_symbols(file, file.section(".symtab"))
            elf.read_notes(file.section(".note"))
            elf.write(file)
            survivors += 1
    assert 0 < survivors < 1000


def test_a_small_file_cannot_ask_for_much_memory():
    file = sample(64)
    file.section(".strtab").data = b"\0" + b"x" * 60_000 + b"\0"
    file.section(".symtab").data = (b"\1" + bytes(23)) * 1000
    with pytest.raises(elf.ElfError, match="overlap"):
        elf.read_symbols(file, file.section(".symtab"))
    file.sections += [Section("x" * 60_000)] * 1000
    with pytest.raises(elf.ElfError, match="overlap"):
        elf.read(elf.write(file))
    file.segments *= 2500
    with pytest.raises(elf.ElfError, match="5,000 segments times 1,008 sections"):
        elf.read(elf.write(file))
    file.sections[8:] = [Section("a", Kind.PROGBITS, b"a", alignment=2**16)] * 5000
    with pytest.raises(elf.ElfError, match="the limit is 268,435,456"):
        elf.write(file)


def test_strings_keep_their_offsets():
    strings = elf.Strings(b"\0one\0two\0one\0cut")
    assert [strings.add(text) for text in ("two", "one", "", "cut", "cut")] == [5, 1, 0, 17, 17]
    assert strings.at(17) == "cut"
