"""Quantised outputs of the norms and of mHC. docs/quant.md has the formats."""

import math
from typing import Any, Literal, NamedTuple, TypedDict

from lathe._launch import launch
from lathe._ops import Arguments

Format = Literal["fp8_tensor", "fp8_token", "fp8_group", "int8_token", "mxfp8", "nvfp4"]


class Quantised(NamedTuple):
    """What an op with `quant` returns in place of its result."""

    codes: Any
    scales: Any  # for "fp8_tensor", the given one
    out: Any  # the 16-bit result if `out` is True or a buffer, and else None


class QuantOptions(TypedDict, total=False):
    """These go with `quant`."""

    codes: Any
    scales: Any
    given_scale: Any  # one fp32 on the device, for "fp8_tensor" and "nvfp4"
    quant_group: int  # for "fp8_group": 32, 64 or by default 128
    scale_layout: Literal["rows", "columns", "packed", "swizzled"]
    power_of_two: bool
    max_floor: float  # 1e-10 by default
    max_ceiling: Any  # one fp32 on the device


def launch_for_result(op: str, arguments: Arguments, others: tuple[str, ...] = ()) -> Any:
    """Returns `out`, or a `Quantised`. `others` are allocated too."""
    quant = arguments.get("quant")
    if quant is None or quant == "none":
        launch(op, arguments, ("out", *others))
        return arguments["out"]
    outputs = ["codes"] if quant == "fp8_tensor" else ["codes", "scales"]
    if isinstance(arguments.get("out"), bool):
        outputs += ["out"] if arguments.pop("out") else []
    # The rows that pad these layouts are no part of what a matrix product takes.
    is_padded = arguments.get("scales") is None and arguments.get("scale_layout") in (
        "columns",
        "packed",
    )
    launch(op, arguments, (*outputs, *others))
    codes, scales = (
        arguments["codes"],
        arguments["given_scale" if quant == "fp8_tensor" else "scales"],
    )
    if is_padded:
        scales = scales[: math.prod(codes.shape[:-1])]
    return Quantised(codes, scales, arguments.get("out"))
