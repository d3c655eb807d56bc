"""The C API's failures, as exceptions."""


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
