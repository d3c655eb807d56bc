"""The C API's failures, as exceptions."""

from typing import TypeVar

Number = TypeVar("Number", int, float)


class Error(RuntimeError):
    """`status` is the C API's name for the kind of failure, such as "not_cached"."""

    status: str = "internal"


class ArgumentError(Error, ValueError):
    """A wrong argument, manifest or setting. Nothing was launched."""

    status = "invalid_argument"


def from_status(message: str, status: str) -> Error:
    error = (ArgumentError if status == ArgumentError.status else Error)(message)
    error.status = status
    return error


def code_of(name: str, value: str, codes: dict[str, int]) -> int:
    """The C API's number for one of an argument's words."""
    if value not in codes:
        raise ArgumentError(f"{name} must be one of {[*codes]}, got {value!r}")
    return codes[value]


def nonzero(name: str, value: Number) -> Number:
    """For an argument whose zero the C API would take for its default."""
    if value == 0:
        raise ArgumentError(f"{name} must not be 0")
    return value
