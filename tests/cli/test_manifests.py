import json
from pathlib import Path

import pytest

ENTRY = {"op": "rms_norm", "hidden": 64, "dtype": "bf16"}
CLEAN = json.dumps({"version": 1, "ops": [ENTRY]}, indent=2)


def names(cli, content):
    """Without a compiler each kernel fails at once, and the report still names it."""
    path = cli.manifest(content)
    report = cli.report("warmup", path, "--target", "sm_90", code=1, LATHE_NVRTC_LIBRARY="none")
    return sorted(entry["name"] for entry in report["entries"])


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " // größe\n", 1) + "/* the end */",
        ("// größe\r\n" + CLEAN).encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.upper(),
        CLEAN.replace("64", "64.0").replace("1,", "1.0,"),
        ENTRY | {"hidden": " 64", "dtype": "torch.bfloat16", "weight": "Same", "bias": None},
        ENTRY | {"hidden": [64, 64], "residual": "False", "_note": "ignored"},
    ],
    ids=range(9),
)
def test_a_file_as_people_save_it_gives_the_clean_result(cli, content):
    assert names(cli, content) == names(cli, CLEAN) != []


def test_gate_mode_is_another_name_of_gate(cli):
    gated = names(cli, ENTRY | {"gate": "silu"})
    assert names(cli, ENTRY | {"gate_mode": "silu"}) == gated != names(cli, ENTRY)
    both = cli.manifest(ENTRY | {"gate": "silu", "gate_mode": "sigmoid"})
    assert "give only one" in cli.run("warmup", both, "--target", "sm_90", code=2).stderr
    problem = ("rms_norm", "--hidden", 64, "--dtype", "bf16", "--target", "sm_90")
    assert cli.report("explain", *problem, "--gate-mode", "silu")["problem"]["gate"] == "silu"


def test_lists_multiply_out(cli):
    lists = {"op": ["rms_norm", "layer_norm"], "hidden": [64, 96], "dtype": ["fp16", "fp32"]}
    shapes = {name.split("_threads")[0] for name in names(cli, lists)}
    assert shapes == {
        f"{op}_hidden{hidden}_{dtype}"
        for op in lists["op"]
        for hidden in lists["hidden"]
        for dtype in lists["dtype"]
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("[]", "expected an object"),
        (CLEAN[:-1], "not valid JSON: parse error at line 10"),
        ('{"version": 1, "ops": [],}', "a comma too many"),
        (CLEAN + "\0junk", "zero byte"),
        (CLEAN.encode("utf-16")[:-1], "cut short"),
        (b'{"version": "\xff"}', "not valid JSON"),
        ('{"ops": []}', '"version" is missing'),
        ('{"version": 2, "other": []}', "this lathe reads version 1"),
        ('{"version": 1, "op": []}', 'unknown key "op"; did you mean "ops"?'),
        ('{"version": 1, "ops": {}}', '"ops" must be a list'),
        ('{"version": 1, "ops": [3]}', 'ops[0]: expected an object with the key "op"'),
        (CLEAN.replace('"dtype"', '"Hidden": 8, "dtype"'), 'the key "Hidden" is given twice'),
        (ENTRY | {"op": "rmsnorm"}, 'ops[0]: unknown op "rmsnorm"; did you mean "rms_norm"?'),
        (ENTRY | {"hidden_size": 1}, 'unknown key "hidden_size"; did you mean "hidden"?'),
        ({"op": "rms_norm", "hidden": 64}, 'rms_norm needs "dtype"'),
        (ENTRY | {"hidden": []}, "empty list"),
        (ENTRY | {"rows": 8}, "has no place in a manifest"),
        (ENTRY | {"dtype": "half"}, "must be one of fp16"),
        (ENTRY | {"dtype": "int8"}, "must be one of fp16, bf16, fp32, fp64"),
        (ENTRY | {"weight": "none", "weight_offset": True}, "weight_offset needs a weight"),
        *[
            (ENTRY | {"hidden": hidden}, '"hidden" must be a whole number from 1 to')
            for hidden in (0, -8, 64.5, 1e30, "nan", "64;int x", True, None, [[64]])
        ],
        (ENTRY | {"hidden": list(range(1, 6000)), "residual": [False, True]}, "more than 10000"),
        ("[" * 100000, "nests deeper than 32"),
        (CLEAN + " " * 2**20, "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[:30].replace("\0", ""),
)
def test_a_bad_manifest_is_refused_with_its_cause(cli, content, message):
    error = cli.run("warmup", cli.manifest(content), "--target", "sm_90", code=2).stderr
    assert "manifest.json: " in error and message in error
    assert not (cli.folder / "cache").exists()


@pytest.mark.parametrize(
    ("path", "message"),
    [("missing.json", "No such file"), (".", "Is a directory"), ("/dev/zero", "larger than 1 MiB")],
)
def test_a_file_that_cannot_be_read(cli, path, message):
    assert message in cli.run("warmup", path, "--target", "sm_90", code=2).stderr


def test_a_manifest_that_the_first_release_recorded_opens_whole(cli):
    recorded = (Path(__file__).parents[1] / "host/data/manifest-v1.json").read_bytes()
    kernels = "\n".join(names(cli, recorded))
    for entry in json.loads(recorded)["ops"]:
        assert entry["op"] in kernels
    for constants in [
        "rms_norm_hidden64_fp32_threads16_items1",
        "weight_fp32_gate_silu_rounding_twice",
        "weight_fp16_weight_offset_residual",
        "channels64_width3_bf16_bias_fp32_silu",
        "value_dim32_bf16_state_dtype_bf16",
        "hidden64_streams2",
        "bias_place_before",
    ]:
        assert constants in kernels
