"""Checks the arguments of a call against a program's parameters."""

from __future__ import annotations

import numpy as np

from warploom.emulator.interpreter import Run
from warploom.emulator.tensors import Memory
from warploom.emulator.values import scalar
from warploom.errors import ArgumentError
from warploom.ir import Tensor, Value, arithmetic
from warploom.ir.arithmetic import Array

Argument = Array | int | float


def accept(run: Run, parameter: Value, argument: Argument) -> Memory | Array:
    """What a parameter holds during a call."""
    if not isinstance(parameter.type, Tensor):
        if np.ndim(argument):
            raise ArgumentError(f"{parameter.hint} must be a number, and is an array")
        number = arithmetic.exact(np.asarray(argument).item(), parameter.dtype)
        return scalar(number, parameter)
    if not isinstance(argument, np.ndarray):
        kind = type(argument).__name__
        raise ArgumentError(f"{parameter.hint} must be a NumPy array, and is of type {kind}")
    if not _fits(argument, parameter.type):
        raise ArgumentError(
            f"{parameter.hint} must be a {parameter.type}, and is {argument.dtype} with shape "
            f"{argument.shape} and byte strides {argument.strides}"
        )
    return Memory(run, parameter, argument)


def _fits(array: Array, tensor: Tensor) -> bool:
    if array.dtype != tensor.dtype.numpy or array.ndim != tensor.rank:
        return False
    if any(f.value not in (None, size) for f, size in zip(tensor.shape, array.shape, strict=True)):
        return False
    return not array.size or all(
        stride % array.itemsize == 0 and fact.value in (None, stride // array.itemsize)
        for fact, size, stride in zip(tensor.strides, array.shape, array.strides, strict=True)
        if size > 1
    )
