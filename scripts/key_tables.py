"""Rewrites the tables of manifest keys in docs/cli.md from the installed library's field lists."""

import json
import re
from itertools import groupby
from pathlib import Path
from typing import Any

from lathe import _native

PAGE = Path(__file__).parents[1] / "docs/cli.md"
Listed = dict[str, Any]


def _keys(op: Listed) -> list[Listed]:
    return [field for field in op["fields"] if not field["run_time"]]


def _word(value: object) -> str:
    return f"`{str(value).lower()}`"


def _values(key: Listed) -> str:
    words = ["{:,} to {:,}".format(*key["range"])] if "range" in key else []
    models = " or else ".join(map(_word, key.get("same_as", ())))
    words += [
        _word(value) + (f" as {models}" if value == "same" else "") for value in key["values"]
    ]
    return ", ".join(words)


def _table(ops: list[Listed]) -> str:
    lines = [f"For {', '.join(_word(op['name']) for op in ops)}:", ""]
    lines += ["| Key | Meaning | Values | Default |", "|---|---|---|---|"]
    for key, *twins in zip(*map(_keys, ops), strict=True):
        name = " or ".join(_word(key[part]) for part in ("name", "alias") if part in key)
        default = "required" if key["default"] is None else _word(key["default"])
        for op, twin in zip(ops[1:], twins, strict=True):
            if twin["default"] != key["default"]:
                default += f"; {_word(twin['default'])} for {_word(op['name'])}"
        lines.append(f"| {name} | {key['help']} | {_values(key)} | {default} |")
    return "\n".join(lines) + "\n"


def rewritten(page: str) -> str:
    ops = filter(_keys, json.loads(_native.list_ops())["ops"])
    groups = groupby(ops, lambda op: [key["name"] for key in _keys(op)])
    tables = "\n".join(_table(list(group)) for _, group in groups)
    return re.sub(r"(?s)(?<=<!-- keys -->\n).*?(?=<!-- /keys -->)", lambda _: tables, page)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text()))
