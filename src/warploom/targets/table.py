"""The device table: what each chip can do, and its limits.

NVIDIA's limits are those of the CUDA programming guide's table of compute capabilities, and its
units of allocation those of `cuda_occupancy.h`. AMD's are those of its ISA manuals. The count
of multiprocessors is a typical card's, until a driver says otherwise.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from warploom.errors import ArgumentError
from warploom.ir.dtypes import DType, bfloat16, float16
from warploom.targets import matrix
from warploom.targets.matrix import MatrixInstruction
from warploom.targets.rates import HOPPER, UNMEASURED, Rates

KIB = 1024


@dataclass(frozen=True)
class Target:
    """One kind of chip. Passes ask it what it can do, and never test its name."""

    name: str
    vendor: Literal["nvidia", "amd"]
    multiprocessors: int
    shared_per_block: int
    shared_per_multiprocessor: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    matrix: tuple[MatrixInstruction, ...]
    """Best first."""
    lanes: int = 32
    threads_per_block: int = 1024
    registers_per_thread: int = 255
    registers_per_multiprocessor: int = 64 * KIB
    shared_reserved: int = KIB
    """Shared memory that the system takes for each resident block."""
    shared_unit: int = 128
    """A block's shared memory is allocated in multiples of this many bytes."""
    register_unit: int = 8
    """A thread's registers are allocated in multiples of this."""
    partitions: int = 4
    """The equal parts of a multiprocessor's register file. A warp's registers lie within one."""
    scalar_registers_per_partition: int = 0
    """Or 0 where they limit nothing."""
    barriers_per_multiprocessor: int = 0
    """Named barriers for all resident blocks together, or 0 where they limit nothing."""
    blocks_per_grid: int = 2**31 - 1
    blocks_per_cluster: int = 1
    async_copy: bool = False
    paired_floats: tuple[DType, ...] = ()
    """The 16-bit floats that it adds and multiplies two at a time, as they are."""
    converts_fp8: bool = False
    """It has instructions that round to fp8, and widen it."""
    fast_float64: bool = False
    """It computes in float64 at half the rate of float32, and not at a small fraction of it."""
    shared_atomics: bool = False
    vector_atomics: bool = False
    """It adds a vector of floats of up to 32 bits to global memory in one instruction."""
    register_prefetch: bool = False
    """Operands are best loaded into registers an iteration before they are multiplied."""
    ldmatrix: bool = False
    stmatrix: bool = False
    early_launch: bool = False
    """A kernel can set itself up while the one before it ends."""
    tma: bool = False
    """The compiler uses TMA, mbarriers and `setmaxnreg`, so a kernel can have a loader role."""
    ptx_version: tuple[int, int] = (8, 1)
    """The oldest PTX that has both an NVIDIA chip and every instruction that we use."""
    rates: Rates = field(default=UNMEASURED, repr=False)
    """They guide only the choice of a schedule, so the disk cache's key leaves them out."""

    @property
    def chip_has_tma(self) -> bool:
        """Whether the hardware has it, even where the compiler does not use it."""
        return self.vendor == "nvidia" and capability(self.name) >= 90

    @property
    def runs_ptx(self) -> bool:
        return self.vendor == "nvidia"

    def instruction(self, name: str) -> MatrixInstruction:
        return next(instruction for instruction in self.matrix if instruction.name == name)


def _nvidia(name: str, count: int, shared_kib: int, threads: int, blocks: int) -> Target:
    shared = shared_kib * KIB
    chip = Target(name, "nvidia", count, shared - KIB, shared, threads, blocks, matrix.AMPERE)
    return replace(
        chip, paired_floats=(float16,), async_copy=True, shared_atomics=True, ldmatrix=True
    )


def _clustered(chip: Target, barriers: int = 64) -> Target:
    return replace(
        chip,
        blocks_per_cluster=8,
        barriers_per_multiprocessor=barriers,
        paired_floats=(float16, bfloat16),
        matrix=matrix.WITH_FP8,
        converts_fp8=True,
        vector_atomics=True,
        stmatrix=True,
        early_launch=True,
    )


def _for_float64(chip: Target, instruction: MatrixInstruction) -> Target:
    return replace(chip, fast_float64=True, matrix=(*chip.matrix, instruction))


def _blackwell(chip: Target, ptx_version: tuple[int, int], barriers: int) -> list[Target]:
    """With its architecture-specific and family-specific targets. Families came with PTX 8.8."""
    chip = replace(_clustered(chip, barriers), ptx_version=ptx_version)
    chip = _for_float64(chip, matrix.HOPPER_FLOAT64) if chip.fast_float64 else chip
    family = replace(chip, name=f"{chip.name}f", ptx_version=max(ptx_version, (8, 8)))
    return [chip, replace(chip, name=f"{chip.name}a"), family]


def _amd(name: str, count: int, threads: int, units: tuple[MatrixInstruction, ...]) -> Target:
    """A multiprocessor is one compute unit."""
    chip = Target(name, "amd", count, 64 * KIB, 64 * KIB, threads, 32, units)
    chip = replace(chip, paired_floats=(float16,), shared_atomics=True)
    return replace(chip, shared_reserved=0, shared_unit=512, register_prefetch=True)


def _rdna3(name: str, count: int) -> Target:
    """Two SIMDs, each with 16 waves and 1536 VGPRs."""
    chip = replace(_amd(name, count, 1024, matrix.RDNA3), partitions=2, register_unit=24)
    return replace(chip, registers_per_thread=256, registers_per_multiprocessor=96 * KIB)


def _cdna(name: str, count: int) -> Target:
    """Four SIMDs, each with 8 waves and 512 VGPRs and AGPRs together."""
    chip = replace(
        _amd(name, count, 2048, matrix.CDNA), lanes=64, scalar_registers_per_partition=800
    )
    return replace(chip, registers_per_thread=512, registers_per_multiprocessor=128 * KIB)


_TURING = Target("sm_75", "nvidia", 40, 64 * KIB, 64 * KIB, 1024, 16, matrix.TURING)
_HOPPER = _clustered(_nvidia("sm_90", 132, 228, 2048, 32))
_WITH_WGMMA = replace(_HOPPER, name="sm_90a", matrix=matrix.HOPPER, tma=True, rates=HOPPER)

TARGETS = {
    chip.name: chip
    for chip in (
        replace(_TURING, shared_reserved=0, shared_unit=256, shared_atomics=True, ldmatrix=True),
        _for_float64(_nvidia("sm_80", 108, 164, 2048, 32), matrix.AMPERE_FLOAT64),
        _nvidia("sm_86", 84, 100, 1536, 16),
        _nvidia("sm_87", 16, 164, 1536, 16),
        replace(_nvidia("sm_88", 12, 100, 1536, 16), ptx_version=(9, 0)),
        replace(_nvidia("sm_89", 128, 100, 1536, 24), matrix=matrix.ADA, converts_fp8=True),
        *(_for_float64(chip, matrix.HOPPER_FLOAT64) for chip in (_HOPPER, _WITH_WGMMA)),
        *_blackwell(
            replace(_nvidia("sm_100", 148, 228, 2048, 32), fast_float64=True), (8, 7), barriers=64
        ),
        *_blackwell(_nvidia("sm_103", 148, 228, 2048, 32), (8, 8), barriers=64),
        *_blackwell(_nvidia("sm_107", 148, 228, 1024, 16), (9, 4), barriers=16),
        *_blackwell(_nvidia("sm_110", 20, 228, 1536, 24), (9, 0), barriers=24),
        *_blackwell(_nvidia("sm_120", 170, 100, 1536, 24), (8, 7), barriers=24),
        *_blackwell(_nvidia("sm_121", 48, 100, 1536, 24), (8, 8), barriers=24),
        _rdna3("gfx1100", 96),
        _rdna3("gfx1101", 60),
        _cdna("gfx90a", 104),
        _cdna("gfx942", 304),
    )
}


def capability(name: str) -> int:
    """90 for sm_90a."""
    return int(name.removeprefix("sm_").rstrip("af"))


def chips_up_to(name: str) -> list[Target]:
    """The NVIDIA targets whose PTX a chip can run and later ones too, the newest first."""
    plain = [chip for chip in TARGETS.values() if re.fullmatch(r"sm_\d+", chip.name)]
    return [chip for chip in reversed(plain) if capability(chip.name) <= capability(name)]


def get_target(name: str) -> Target:
    if name not in TARGETS:
        raise ArgumentError(f"unknown target {name!r}", hint=f"use one of {', '.join(TARGETS)}")
    return TARGETS[name]
