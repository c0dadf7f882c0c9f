"""What every check of a kernel's results goes by: the tolerances, and which outputs to poison."""

from __future__ import annotations

from warploom.ir import Effect, Program

TOLERANCES = {
    # Four roundings to the dtype. Attention needs more than one, as it narrows its weights too.
    "bfloat16": 2.0**-6,
    "float16": 2.0**-9,
    # Room for sums of many thousands of terms, and a sixteenth of one rounding to tf32.
    "float32": 2.0**-15,
    "float64": 2.0**-44,
}
"""By the result's dtype. Integers and bools must be exact."""


def tensors_read(traced: Program) -> set[str]:
    """The names of the parameters whose old contents count."""
    read = {op.operands[0] for op in traced.body.walk() if Effect.READ in op.effects}
    return {value.hint for value in traced.body.arguments if value in read}
