"""Writes docs/reference.md from the signatures and docstrings of the installed package."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/reference.md"
_MODULES = ["lathe", "lathe.nn", "lathe.transformers"]
_HEAD = """# Python reference

`scripts/python_reference.py` writes this page from the docstrings.
[python.md](python.md) is the guide. An `Array` is a PyTorch tensor or any other array with DLPack.
`Unpack[...]` names a set of [keywords](#keywords).
"""


def _block(code: str) -> str:
    return f"```py\n{code}\n```"


def _signatures(home: ast.Module | ast.ClassDef, name: str, title: str) -> str:
    """Overloads say more than the function that serves them."""
    found = [n for n in home.body if isinstance(n, ast.FunctionDef) and n.name == name]
    lines = []
    defaults = found[-1].args.defaults  # which overloads give as `...`
    for node in found[:-1] or found:
        node.args.defaults = defaults
        parameters = re.sub(r"^self(, )?", "", ast.unparse(node.args))
        result = f" -> {ast.unparse(node.returns)}" if node.returns and name != "__init__" else ""
        lines += textwrap.wrap(f"{title}({parameters}){result}", 110, subsequent_indent="    ")
    return _block("\n".join(lines))


def _fields(kind: type) -> str:
    """The class's annotated names, with the comments beside them."""
    lines = inspect.getsource(kind).splitlines()
    (node,) = ast.parse("\n".join(lines)).body
    assert isinstance(node, ast.ClassDef)
    fields = [n for n in node.body if isinstance(n, ast.AnnAssign)]
    text = "\n".join("\n".join(lines[n.lineno - 1 : n.end_lineno]) for n in fields)
    return _block(textwrap.dedent(text)) if fields else ""


def _docstring(item: Any) -> str:
    return inspect.cleandoc(item.__doc__ or "")


def _describe_class(kind: type) -> Iterator[str]:
    (node,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(node, ast.ClassDef)
    yield _docstring(kind)
    yield _fields(kind)
    for name in dict.fromkeys(n.name for n in node.body if isinstance(n, ast.FunctionDef)):
        if name in ("__init__", "__call__") or not name.startswith("_"):
            yield _signatures(node, name, kind.__name__ if name == "__init__" else f".{name}")
            yield _docstring(getattr(kind, name))


def _describe(module: ModuleType, name: str) -> Iterator[str]:
    item = getattr(module, name)
    yield f"### `{name}`"
    if inspect.isclass(item):
        yield from _describe_class(item)
    else:
        home = ast.parse(inspect.getsource(import_module(item.__module__)))
        yield _signatures(home, name, name)
        yield _docstring(item)


def _keyword_sets(text: str, homes: set[str]) -> Iterator[str]:
    known = {name: item for home in homes for name, item in vars(import_module(home)).items()}
    wanted = list(dict.fromkeys(re.findall(r"Unpack\[(\w+)\]", text)))
    for name in wanted:
        kind = known[name]
        (node,) = ast.parse(inspect.getsource(kind)).body
        assert isinstance(node, ast.ClassDef)
        bases = [base for base in map(ast.unparse, node.bases) if base != "TypedDict"]
        known |= {base: getattr(import_module(kind.__module__), base) for base in bases}
        wanted += [base for base in bases if base not in wanted]
        yield f"### `{name}`"
        yield _docstring(kind)
        yield f"Also those of {', '.join(f'`{base}`' for base in bases)}." if bases else ""
        yield _fields(kind)


def page() -> str:
    parts, homes = [_HEAD.rstrip()], set()
    for module in map(import_module, _MODULES):
        parts.append(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            parts += _describe(module, name)
            homes.add(getattr(module, name).__module__)
    parts += ["## Keywords", *_keyword_sets("".join(parts), homes)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
