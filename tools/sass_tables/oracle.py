"""nvdisasm as the judge of what a word means."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from warploom import elf
from warploom.sass.architectures import Architecture
from warploom.sass.encoding import control
from warploom.sass.encoding.words import (
    ALWAYS,
    INSTRUCTION_BYTES,
    NOP_OPCODE,
    OPCODE_MASK,
    to_bytes,
    to_words,
)
from warploom.toolchain import find_tool

BATCH = 250_000

PLAIN_CONTROL = control.Control(stall=5).bits
_SHOW_DESCRIPTOR = 1 << 101
"""From sm_80 to sm_89, nvdisasm prints an access's descriptor register only with this bit.

Where the word lacks it, we write `mdesc` for `desc`.
"""
_LINE = re.compile(r"^\s*/\*([0-9a-f]+)\*/\s+(.*?)\s*;", re.MULTILINE)
_BAD_ADDRESS = re.compile(r"at address 0x([0-9a-f]+)")
_NONSENSE = re.compile(r"INVALID|\?\?\?")


class Answer(NamedTuple):
    word: int
    text: str
    """Empty if the word is illegal."""
    address: int


Task = Generator[list[int], list[Answer], None]
"""Yields words, and is sent what they mean."""


class Oracle:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.extra_bits = _SHOW_DESCRIPTOR if 80 <= architecture.number < 90 else 0

    def ask(self, words: Sequence[int], own_controls: bool = False) -> list[Answer]:
        """Without `own_controls`, the words get a code that hides none of their `.reuse` flags."""
        starts = range(0, len(words), BATCH)
        batches = (self._batch(words[start : start + BATCH], own_controls) for start in starts)
        return [answer for batch in batches for answer in batch]

    def serve(self, tasks: list[Task]) -> None:
        """Run tasks to their ends, all sharing each run of nvdisasm. They may append more."""
        waiting: list[tuple[Task, list[Answer] | None]] = []
        while tasks or waiting:
            questions = []
            while waiting:
                for task, answers in waiting:
                    if (words := _resume(task, answers)) is not None:
                        questions.append((task, words))
                waiting = [(task, None) for task in tasks]
                tasks.clear()
            replies = iter(self.ask([word for _, words in questions for word in words]))
            waiting = [(task, [next(replies) for _ in words]) for task, words in questions]
            waiting += [(task, None) for task in tasks]
            tasks.clear()

    def _batch(self, words: Sequence[int], own_controls: bool) -> list[Answer]:
        shown = [word & ~control.MASK | PLAIN_CONTROL | self.extra_bits for word in words]
        shown = list(words) if own_controls else shown
        # nvdisasm refuses opcode 0 without saying where it is.
        illegal = {index for index, word in enumerate(words) if not word & OPCODE_MASK}
        name = self.architecture.name.replace("sm_", "SM")
        with TemporaryDirectory() as directory:
            path = Path(directory, "words.bin")
            while True:
                for index in illegal:
                    shown[index] = NOP_OPCODE | ALWAYS | PLAIN_CONTROL
                path.write_bytes(to_bytes(shown))
                finished = find_tool("nvdisasm").run("-b", name, path, check=False, timeout=1800)
                if not finished.returncode:
                    break
                found = {
                    int(n, 16) // INSTRUCTION_BYTES for n in _BAD_ADDRESS.findall(finished.stderr)
                }
                if found <= illegal:
                    raise RuntimeError(f"nvdisasm failed: {finished.stderr[:500]}")
                illegal |= found
        texts = {int(address, 16): text for address, text in _LINE.findall(finished.stdout)}
        answers = []
        for index, word in enumerate(words):
            text = texts.get(index * INSTRUCTION_BYTES, "")
            if index in illegal or _NONSENSE.search(text):
                text = ""
            if self.extra_bits & ~word:
                text = text.replace("desc[", "mdesc[")
            answers.append(Answer(word, text, index * INSTRUCTION_BYTES))
        return answers


def _resume(task: Task, answers: list[Answer] | None) -> list[int] | None:
    try:
        return next(task) if answers is None else task.send(answers)
    except StopIteration:
        return None


def kernels_in(cubins: Iterable[bytes]) -> Iterator[list[int]]:
    """The words of each code section."""
    for cubin in cubins:
        for section in elf.read(cubin).sections:
            if section.name.startswith(".text."):
                yield to_words(section.data)
