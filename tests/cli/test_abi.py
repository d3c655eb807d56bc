"""What programs built against an earlier release rely on. Lines of abi.txt are only ever added."""

import ctypes
import json
import re
import subprocess
from pathlib import Path

INCLUDE = Path(__file__).parents[2] / "include"
RECORDED = Path(__file__).with_name("abi.txt")


def describe_headers(folder):
    """Each function's signature, each field's type and offset, and each constant's value."""
    text = "".join(path.read_text() for path in sorted(INCLUDE.glob("lathe/*.h")))
    text = " ".join(re.sub(r"/\*.*?\*/|^#.*?$", "", text, flags=re.S | re.M).split())
    lines, prints = [], []
    for head, parameters in re.findall(
        r"(?:LATHE_API|LATHE_VIEW|typedef) ([^;{]+?)\( ?([^();]*)\)(?:;| \{)", text
    ):
        lines.append(
            f"{head}({re.sub(r'(?<=[ *])[a-z_]+(?=,|$)', '', parameters)})".replace(
                " ,", ","
            ).replace(" )", ")")
        )
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text):
        for kind, field, extent in re.findall(r" ?([^;]+?) (\w+)(\[\w+\])?;", body):
            prints.append((f"{struct}.{field}: {kind}{extent} at", f"offsetof({struct}, {field})"))
    prints += [(f"{name} =", name) for name in re.findall(r"\b(LATHE_\w+) = ?\d", text)]
    prints.append(("sizeof(lathe_tensor) =", "sizeof(lathe_tensor)"))

    calls = "".join(f'printf("{label} %ld\\n", (long){value});' for label, value in prints)
    source = f'#include <stdio.h>\n#include "lathe/lathe.h"\nint main(void) {{ {calls} }}'
    program = folder / "abi"
    subprocess.run(
        ["cc", "-xc", "-", "-I", INCLUDE, "-o", program], input=source, text=True, check=True
    )
    return lines + subprocess.check_output([program], text=True).splitlines()


def test_the_headers_keep_every_recorded_line(tmp_path):
    recorded, current = set(RECORDED.read_text().splitlines()), set(describe_headers(tmp_path))
    assert not recorded - current, "this breaks programs built against an earlier release"
    assert not current - recorded, "add these to abi.txt"


def test_the_library_exports_the_recorded_functions_and_nothing_else(cli):
    table = subprocess.check_output(
        ["nm", "-D", "--defined-only", cli.build / "lib/liblathe.so"], text=True
    )
    exported = {line.split()[-1].split("@")[0] for line in table.splitlines()}
    assert exported == set(re.findall(r" (lathe_\w+)\(", RECORDED.read_text()))


def test_the_view_helpers_can_be_called_without_their_header(cli):
    class Tensor(ctypes.Structure):
        _fields_ = (
            ("data", ctypes.c_void_p),
            ("dtype", ctypes.c_int32),
            ("rank", ctypes.c_int32),
            ("shape", ctypes.c_int64 * 8),
            ("strides", ctypes.c_int64 * 8),
        )

    library, wide = ctypes.CDLL(cli.build / "lib/liblathe.so"), ctypes.c_int64
    for name in ("matrix", "columns", "split_heads"):
        getattr(library, f"lathe_{name}").restype = Tensor
    fp32 = int(re.search(r"LATHE_FP32 = (\d+)", RECORDED.read_text())[1])
    rows = library.lathe_matrix(ctypes.c_void_p(4096), fp32, wide(3), wide(100))
    heads = library.lathe_split_heads(library.lathe_columns(rows, wide(10), wide(32)), wide(2))
    assert (heads.data, heads.rank) == (4136, 3)
    assert (heads.shape[:3], heads.strides[:3]) == ([3, 2, 16], [100, 16, 1])


def test_each_table_of_arguments_is_its_headers_struct(cli, tmp_path):
    kinds = {
        "lathe_tensor": {"input", "output", "updated"},
        "int32_t": {"flag", "choice", "integer", "reserved"},
        "int64_t": {"flag", "choice", "integer"},
        "double": {"real"},
        "const char*": {"config"},
        "void*": {"workspace"},
        "size_t": {"workspace_bytes"},
    }
    report = ctypes.c_char_p()
    assert ctypes.CDLL(cli.build / "lib/liblathe.so").lathe_list_ops(ctypes.byref(report)) == 0
    headers = "\n".join(describe_headers(tmp_path))
    ops = json.loads(report.value)["ops"]
    assert {op["name"] for op in ops} == set(re.findall(r"lathe_(\w+)_prepare\(", headers))
    for op in ops:
        (struct,) = re.findall(rf"lathe_{op['name']}\(lathe_context\*, const (\w+)\*", headers)
        _, *members = re.findall(rf"^{struct}\.(\w+): (.+) at (\d+)$", headers, re.M)
        for (name, kind, offset), argument in zip(members, op["arguments"], strict=True):
            assert (argument["name"], argument["offset"]) == (name, int(offset))
            assert argument["role"] in kinds[kind], name
