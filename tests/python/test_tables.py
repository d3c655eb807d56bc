"""What follows from the library's tables: keywords, the shapes of outputs and the manual's keys."""

import ast
import inspect
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import lathe
from lathe import _native, _ops
from scripts import key_tables, python_reference

ROOT = Path(__file__).parents[2]
KEYWORDS = {
    "rms_norm": lathe.norm.Options,
    "layer_norm": lathe.norm.Options,
    "rms_norm_backward": lathe.norm.BackwardOptions,
    "layer_norm_backward": lathe.norm.BackwardOptions,
    "gated_delta_decode": lathe.delta.DecodeOptions,
    "gated_delta_prefill": lathe.delta.PrefillOptions,
    "gated_delta_backward": lathe.delta_backward.RuleBackwardOptions,
    "gated_delta_layer": lathe.delta_layer.LayerOptions,
    "gated_delta_flush": lathe.delta_replay.FlushOptions,
    "gated_delta_advance": lathe.delta_replay.AdvanceOptions,
    "causal_conv1d": lathe.conv.ConvOptions,
    "causal_conv1d_backward": lathe.conv.ConvBackwardOptions,
    "mhc_pre": lathe.mhc.PreOptions,
    "mhc_post": None,
    "mhc_fused": lathe.mhc.FusedOptions,
    "mhc_head": lathe.mhc.HeadOptions,
    "mhc_pre_backward": lathe.mhc_backward.PreBackwardOptions,
    "mhc_post_backward": lathe.mhc_backward.PostBackwardOptions,
    "mhc_fused_backward": lathe.mhc_backward.FusedBackwardOptions,
    "mhc_head_backward": lathe.mhc_backward.HeadBackwardOptions,
    "log_softmax_topk": lathe.beam.TopOptions,
}
# The overloads have those of the forward norms, and RMSNorm refuses the last.
UNLISTED = {
    "rms_norm": {"bias", "residual", "quant"},
    "layer_norm": {"residual", "quant"},
    "rms_norm_backward": {"mean"},
}


@pytest.mark.parametrize("op", [op for op in _ops.ARGUMENTS if not op.startswith("beam_")])
def test_the_typed_keywords_are_the_ops_arguments(op):
    typed = set(inspect.signature(getattr(lathe, op)).parameters) - {"options"}
    typed |= set(KEYWORDS[op].__annotations__) if KEYWORDS[op] else set()
    typed -= {"key_dim"}  # the layer's, where Python calls its three ops
    assert typed | UNLISTED.get(op, set()) == {a.name for a in _ops.ARGUMENTS[op]} | {"stream"}


def test_an_unknown_keyword_is_refused(device):
    import torch

    x = torch.ones(2, 8, device=device)
    for given in (x, x.clone().requires_grad_()):
        with pytest.raises(TypeError, match="unexpected keyword argument 'weight_ofset'"):
            lathe.rms_norm(given, weight_ofset=True)


@pytest.mark.parametrize(
    ("op", "name", "arguments", "wanted"),
    [
        (
            "rms_norm",
            "rstd",
            {"x": ("float64", (2, 3, 4), (12, 4, 1)), "axes": 2},
            ("x", (0,), (2,), "float64"),
        ),
        (
            "mhc_pre",
            "comb_out",
            dict.fromkeys(
                ["residual", "fn", "base", "scale"], ("float16", (5, 4, 64), (256, 64, 1))
            ),
            ("residual", (0, 1, 1), (5, 4, 4), "float32"),
        ),
        (
            "log_softmax_topk",
            "tokens",
            {"logits": ("float16", (7, 100), (100, 1)), "k": 3},
            ("logits", (0, -1), (7, 3), "int64"),
        ),
    ],
)
def test_an_outputs_shape_names_its_source(op, name, arguments, wanted):
    assert _native.describe_output(op, arguments, name)[:4] == wanted


def test_the_manual_has_todays_keys():
    page = key_tables.PAGE.read_text()
    assert "`weight_offset`" in page
    assert key_tables.rewritten(page) == page, "run scripts/key_tables.py"


def test_the_reference_has_todays_docstrings():
    page = python_reference.PAGE.read_text()
    assert all(f"### `{name}`" in page for name in lathe.__all__)
    assert python_reference.page() == page, "run scripts/python_reference.py"


def test_no_modules_import_each_other():
    files = {path.stem: path for path in (ROOT / "python/lathe").glob("*.py")}

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = ((prefix + alias.name).split(".") for alias in node.names)
                yield from (parts[1] for parts in names if parts[0] == "lathe" and parts[1:])

    graph = {name: set(imported(path)) & set(files) for name, path in files.items()}
    assert "_launch" in graph["norm"]
    TopologicalSorter(graph).prepare()


def test_the_extension_names_no_op():
    sources = "".join(path.read_text() for path in (ROOT / "python/binding").iterdir())
    assert [op for op in _ops.ARGUMENTS if op in sources] == []
