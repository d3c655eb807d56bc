"""The manual's examples of ops run, and those in C compile."""

import re
import subprocess

import pytest

import lathe


def examples(root, page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (root / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/mhc.md", "docs/beam.md"])
def test_the_first_python_example_runs(pytestconfig, device, page):
    from bench.mhc import draw, torch

    names = draw(3, 136, torch.bfloat16, device)
    if "mhc" not in page:
        names |= {"residual": names["x"].clone(), "bias": names["weight"].clone()}
    names |= {"lathe": lathe, "logits": torch.randn(2, 4, 97, device=device)}
    exec(examples(pytestconfig.rootpath, page, "python")[0], names)
    assert names["log_probs" if "beam" in page else "y"].isfinite().all()


@pytest.mark.parametrize("page", ["README.md", "docs/templates.md"])
def test_the_c_example_compiles(pytestconfig, page):
    given = "void *x, void *y, void *weight, int rows, lathe_stream stream, lathe_context *context"
    (body,) = examples(pytestconfig.rootpath, page, "c")
    source = f"#include <stdio.h>\n#include <lathe/lathe.h>\nvoid f({given}) {{{{\n{body}}}}}"
    command = ["cc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "-Iinclude", "-xc", "-"]
    subprocess.run(command, input=source, text=True, cwd=pytestconfig.rootpath, check=True)
