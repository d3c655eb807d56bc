"""The manual's examples run, and those in C compile."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import lathe

pytest.importorskip("torch")

import torch

from bench.mhc import draw
from tests.python.serve_models import CONFIGS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(language):
    found = [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]
    assert found
    return found


@pytest.fixture
def on_a_build_host(tmp_path):
    """Runs Python with the real compiler and no GPU, beside the files that the examples name."""
    (tmp_path / "Qwen3-Next").mkdir()
    # With equal counts of narrow heads, it has a fraction of the kernels to compile.
    config = CONFIGS[0] | {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    config |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    (tmp_path / "Qwen3-Next/config.json").write_text(json.dumps(config))
    (tmp_path / "include").mkdir()
    (tmp_path / "include/util.h").write_text("")
    (tmp_path / "clear.cu").write_text('extern "C" __global__ void clear(int* y) { *y = WIDTH; }')
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LATHE_")}
    environment |= {"LATHE_CUDA_LIBRARY": "none.so", "LATHE_CACHE_DIR": str(tmp_path / "baked")}

    def run(*words, stdin=None):
        command = [sys.executable, *words]
        subprocess.run(command, cwd=tmp_path, env=environment, input=stdin, text=True, check=True)
        assert any((tmp_path / "baked").rglob("*.kernel"))

    return run


def delta_inputs(device):
    def normal(*shape):
        return torch.randn(*shape, device=device)

    return {
        "x": normal(1, 8192).bfloat16(),
        "z": normal(1, 32, 128).bfloat16(),
        "norm_weight": normal(128),
        "conv_weight": normal(8192, 4),
        "windows": normal(2, 8192, 3),
        "states": normal(2, 32, 128, 128),
        "ba": normal(1, 64),
        "A_log": normal(32),
        "dt_bias": normal(32),
        "starts": torch.arange(2, dtype=torch.int32, device=device),
        "slots": torch.ones(1, dtype=torch.int32, device=device),
    }


@pytest.mark.parametrize("example", examples("python"))
def test_a_python_example_runs(example, device, on_a_build_host, capsys):
    if "lathe.warmup" in example:
        on_a_build_host("-c", f"import lathe\n{example}")
        return
    if "patch(model)" in example:
        from bench.models import build

        exec(example, {"model": build("llama", "cpu", small=True)})
        assert "rms_norm" in capsys.readouterr().out
        return
    if "custom_generate" in example:
        from bench.models import build

        names = {"model": build("llama", device, small=True), "prompts": torch.ones(1, 3).long()}
        exec(f"import lathe.transformers\nprompts = prompts.to(model.device)\n{example}", names)
        assert names["tokens"].shape[1] > 3
        return
    if "lathe.Kernel" in example:
        y = torch.zeros(2048, device=device)
        exec(example, {"lathe": lathe, "y": y})
        assert (y == 1.5).all()
        return
    names = delta_inputs(device) if "delta" in example else draw(3, 128, torch.bfloat16, device)
    if "rms_norm" in example:
        names |= {"residual": names["x"].clone(), "bias": names["weight"].clone()}
    names |= {"lathe": lathe, "logits": torch.randn(2, 4, 97, device=device)}
    exec(example, names)
    (result,) = {"y", "out", "log_probs", "scales"} & set(names)
    assert names[result].isfinite().all() and names[result].any()


@pytest.mark.parametrize("example", examples("json"))
def test_a_manifest_bakes(example, on_a_build_host):
    on_a_build_host("-m", "lathe", "warmup", "-", "--target", "sm_90", stdin=example)


def test_the_warmup_commands_run(on_a_build_host):
    lines = [line for example in examples("sh") for line in example.values[0].splitlines()]
    commands = [
        shlex.split(line, comments=True) for line in lines if line.startswith("lathe warmup")
    ]
    assert commands
    for words in commands:
        on_a_build_host("-m", *words)


@pytest.mark.parametrize("example", examples("c"))
def test_a_c_example_compiles(example):
    given = "void *x, void *y, void *weight, int rows, lathe_stream stream, lathe_context *context"
    source = f"#include <stdio.h>\n#include <lathe/lathe.h>\nvoid f({given}) {{{{\n{example}}}}}"
    command = ["cc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "-Iinclude", "-xc", "-"]
    subprocess.run(command, input=source, text=True, cwd=ROOT, check=True)
