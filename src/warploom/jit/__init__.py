"""`Kernel`: specialise a function on its arguments, compile it once, and launch it."""

from warploom.jit.arguments import Spec, spec
from warploom.jit.compiled import Compiled
from warploom.jit.emulation import EmulationWarning
from warploom.jit.kernels import Kernel, kernel

__all__ = ["Compiled", "EmulationWarning", "Kernel", "Spec", "kernel", "spec"]
