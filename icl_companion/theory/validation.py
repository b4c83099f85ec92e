"""Argument checks shared by the theory modules. Each error names the argument."""

import math

import torch
from torch import Tensor


class ArgumentError(ValueError):
    """An argument lies outside the domain on which a function is defined."""


def require(condition: bool | Tensor, message: str) -> None:
    """Raise `ArgumentError(message)` unless the condition holds everywhere."""
    if not bool(condition.all() if isinstance(condition, Tensor) else condition):
        raise ArgumentError(message)


def require_finite(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.numel():  # the extremes carry any NaN, without a mask as large as the input
            finite = all(map(math.isfinite, torch.aminmax(tensor.detach())))
            require(finite, f"{name} must be finite, but holds NaN or infinity")


def require_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        require(0 < number < math.inf, f"{name} must be positive and finite, not {number}")


def require_nonnegative(**numbers: float) -> None:
    for name, number in numbers.items():
        require(0 <= number < math.inf, f"{name} must be finite and at least 0, not {number}")


def require_probability(**numbers: float) -> None:
    for name, number in numbers.items():
        require(0 < number < 1, f"{name} must lie strictly between 0 and 1, not {number}")
