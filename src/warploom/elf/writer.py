"""An `Elf` to bytes."""

from __future__ import annotations

import struct

from warploom.elf.entries import Strings
from warploom.elf.model import (
    FILE_HEADER,
    MAGIC,
    MAX_BYTES,
    SECTION_HEADER,
    SEGMENT_HEADER,
    Elf,
    ElfError,
    Part,
    Segment,
)

MAX_SECTIONS = 0xFF00


def offsets(file: Elf) -> dict[int | Part, int]:
    """Where `write` puts each section, by index, and each table.

    Addresses do not affect it, so a linker can call this first and derive them from the answer.
    """
    _add_names(file)
    places: dict[int | Part, int] = {Part.FILE_HEADER: 0, 0: 0}
    end = FILE_HEADER[file.bits].size
    for part in file.order:
        items: list[int | Part] = [part]
        if part is Part.CONTENTS:
            items = list(range(1, len(file.sections)))
        for item in items:
            alignment = file.sections[item].alignment if isinstance(item, int) else file.bits // 8
            if file.padded and alignment:
                end += -end % alignment
            places[item] = end
            end += _stored_size(file, item)
    return places


def write(file: Elf) -> bytes:
    if len(file.sections) > MAX_SECTIONS:
        raise ElfError(f"an ELF file holds {MAX_SECTIONS} sections, not {len(file.sections)}")
    places = offsets(file)
    try:
        contents: dict[int | Part, bytes] = {
            Part.FILE_HEADER: _file_header(file, places),
            Part.SECTION_TABLE: _section_table(file, places),
            Part.SEGMENT_TABLE: b"".join(_segment(file, item, places) for item in file.segments),
        }
    except struct.error as error:
        raise ElfError(f"a value does not fit a header of {file.bits}-bit ELF: {error}") from None
    contents.update(enumerate(section.data for section in file.sections))
    size = max(places[item] + len(data) for item, data in contents.items())
    if size > MAX_BYTES:
        raise ElfError(f"the file would have {size:,} bytes, and the limit is {MAX_BYTES:,}")
    image = bytearray(size)
    for item, data in contents.items():
        image[places[item] : places[item] + len(data)] = data
    return bytes(image)


def _add_names(file: Elf) -> None:
    if not file.names:
        raise ElfError("the file has no section of names", hint="add a section called .shstrtab")
    strings = Strings(file.sections[file.names].data)
    for section in file.sections:
        strings.add(section.name)
    file.sections[file.names].data = strings.data


def _stored_size(file: Elf, item: int | Part) -> int:
    if isinstance(item, int):
        return len(file.sections[item].data)
    return {
        Part.FILE_HEADER: FILE_HEADER[file.bits].size,
        Part.SECTION_TABLE: SECTION_HEADER[file.bits].size * len(file.sections),
        Part.SEGMENT_TABLE: SEGMENT_HEADER[file.bits].size * len(file.segments),
    }[item]


def _file_header(file: Elf, places: dict[int | Part, int]) -> bytes:
    bits = file.bits
    return FILE_HEADER[bits].pack(
        *(MAGIC, bits // 32, 1, 1, file.os_abi, file.abi_version),
        *(file.kind, file.machine, file.version, file.entry),
        places[Part.SEGMENT_TABLE] if file.segments else 0,
        places[Part.SECTION_TABLE],
        file.flags,
        FILE_HEADER[bits].size,
        *(SEGMENT_HEADER[bits].size, len(file.segments)),
        *(SECTION_HEADER[bits].size, len(file.sections)),
        file.names,
    )


def _section_table(file: Elf, places: dict[int | Part, int]) -> bytes:
    strings = Strings(file.sections[file.names].data)
    return b"".join(
        SECTION_HEADER[file.bits].pack(
            *(strings.add(section.name), section.kind, section.flags, section.address),
            *(places[index], section.size),
            *(section.link, section.info, section.alignment, section.entry_size),
        )
        for index, section in enumerate(file.sections)
    )


def _segment(file: Elf, segment: Segment, places: dict[int | Part, int]) -> bytes:
    start = min((places[item] for item in segment.covers), default=0)
    end = max((places[item] + _stored_size(file, item) for item in segment.covers), default=0)
    reserved = sum(file.sections[item].reserved for item in segment.covers if isinstance(item, int))
    place = start, segment.address, segment.address, end - start, end - start + reserved
    if file.bits == 32:
        return SEGMENT_HEADER[32].pack(segment.kind, *place, segment.flags, segment.alignment)
    return SEGMENT_HEADER[64].pack(segment.kind, segment.flags, *place, segment.alignment)
