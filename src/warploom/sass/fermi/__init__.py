"""Fermi (sm_20 and sm_21), in asfermi's syntax and cubin format. None of it has run on hardware."""

from warploom.sass.fermi.code import assemble_kernel
from warploom.sass.fermi.cubin import build
from warploom.sass.fermi.operands import WORD_BYTES

__all__ = ["WORD_BYTES", "assemble_kernel", "build"]
