"""The route through upstream MLIR. It has the direct route's rules, in another spelling."""

from warploom.codegen.mlir.conversion import convert, stage_names
from warploom.codegen.mlir.module import write_module

__all__ = ["convert", "stage_names", "write_module"]
