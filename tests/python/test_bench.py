"""The benchmark's command and its drawing."""

import dataclasses
import json
import re
import runpy
import sys

import pytest

from bench import report

RESULTS = {
    "version": 1,
    "gpu": "Example GPU",
    "dtype": "bfloat16",
    "versions": {"torch": "2"},
    "cases": [
        {
            "op": "rms_norm",
            "shape": "8x64",
            "floor_us": 1,
            "results": {
                "lathe": {"us": 3, "after_gemm_us": 4},
                "eager": {"us": 2},
                "liger": {"skipped": "no module"},
                "fla": {"failed": "wrong result"},
            },
        }
    ],
}


def test_the_docs_are_drawn_from_the_results(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text("before\n<!-- table -->\nstale\n<!-- /table -->\nafter\n")
    report.update_docs(RESULTS, tmp_path)
    text = page.read_text()
    assert "| `rms_norm` | 8x64 | 1.00 | 3.00 (4.00) | **2.00** | skipped | failed |" in text
    assert text.startswith("before") and text.endswith("after\n") and "stale" not in text
    assert "RMS 8x64" in (tmp_path / "performance.svg").read_text()
    with pytest.raises(ValueError, match="version 2"):
        report.update_docs(RESULTS | {"version": 2}, tmp_path)


def test_a_recorded_peer_counts_only_on_its_card(tmp_path):
    case = RESULTS["cases"][0] | {"shape": "1x4096"}
    for gpu, counts in [("NVIDIA H100 80GB HBM3", True), ("Example GPU", False)]:
        results = RESULTS | {"gpu": gpu, "cases": [case]}
        report.draw_chart(results, tmp_path / "chart.svg")
        assert ("FlashInfer" in (tmp_path / "chart.svg").read_text()) == counts
        assert (
            "| 2.00 | skipped | failed | **1.34** FlashInfer" in report.table(results)
        ) == counts


def test_every_case_with_a_recorded_peer_has_a_row_in_the_chart(tmp_path, pytestconfig):
    records = json.loads((pytestconfig.rootpath / "bench/recorded_peers.json").read_text())
    cases = [case | {"floor_us": 1, "results": {"lathe": {"us": 2}}} for case in records["cases"]]
    report.draw_chart(records | {"cases": cases}, tmp_path / "chart.svg")
    peers = "|".join({case["peer"].split()[0] for case in cases})
    assert len(re.findall(f">({peers})<", (tmp_path / "chart.svg").read_text())) == len(cases)


def test_the_published_table_is_that_of_the_published_results(pytestconfig):
    docs = pytestconfig.rootpath / "docs"
    results = json.loads((docs / "performance.json").read_text())
    assert report.table(results) in (docs / "performance.md").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--shape", "64"], "ROWSxCOLUMNS"), (["--op", "norm"], "the ops are rms_norm")],
)
def test_a_wrong_call_is_refused(monkeypatch, capsys, words, message):
    pytest.importorskip("torch")
    monkeypatch.setattr(sys, "argv", ["bench", *words])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("bench", run_name="__main__")
    assert ended.value.code == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("gated_delta_layer", "2x1x2"),
        ("gated_delta_replay", "9x1x1"),
        ("gated_delta_replay", "2x4x1"),
    ],
)
def test_the_cases_of_decoding_give_their_references_results(device, op, shape):
    import torch

    from bench.decoding import FAMILY

    class OnDevice(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(
                *args, **{n: device if n == "device" else v for n, v in (kwargs or {}).items()}
            )

    case = FAMILY.make_case(op, shape, "bfloat16")
    with OnDevice():
        inputs = case.make_inputs()
        calls = [bind(inputs) for bind in case.contenders.values()]
    for call in calls:
        for got, exact in zip(call(), case.reference(inputs), strict=True):
            assert (got - exact).norm() < 2**-8 * exact.norm()


@pytest.mark.gpu
def test_a_wrong_or_missing_contender_gets_no_time():
    from bench.measure import floors_of, measure
    from bench.norm import FAMILY

    case = FAMILY.make_case("rms_norm", "512x1024", "bfloat16")
    others = {"wrong": lambda inputs: lambda: (inputs["x"],), "gone": lambda _: __import__("gone")}
    case = dataclasses.replace(case, contenders=case.contenders | others)
    results = measure(case, ["lathe", "wrong", "gone"], *floors_of([case]))["results"]
    assert results["lathe"]["us"] > 0 and "after_gemm_us" in results["lathe"]
    assert "wrong result" in results["wrong"]["failed"]
    assert "'gone'" in results["gone"]["skipped"]
