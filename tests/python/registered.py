"""Calls of `torch.ops.lathe`, by name, so that a new option moves no argument in the tests."""

import torch

import lathe.torch_ops  # noqa: F401

_UNSET = {"bool": False, "int": 0, "float": 0.0}


def registered(name, **given):
    """Returns the op and all of its arguments in order."""
    op = getattr(torch.ops.lathe, name).default
    values = [given.pop(each.name, _UNSET.get(str(each.type))) for each in op._schema.arguments]
    assert not given, f"{name} has no {given.keys()}"
    return op, tuple(values)


def call(name, **given):
    op, values = registered(name, **given)
    return op(*values)
