import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

ENTRY = {"op": "rms_norm", "hidden": [4096, 128], "dtype": "bf16"}
PROBLEM = ("rms_norm", "--hidden", 4096, "--dtype", "bf16", "--rows", 512)
SMALL = ("rms_norm", "--hidden", 64, "--dtype", "bf16", "--rows", 3)


@pytest.mark.parametrize(
    "verb", [(), ("warmup",), ("explain",), ("bench",), ("cache",), ("doctor",)]
)
def test_help_has_examples(cli, verb):
    assert re.search(r"Examples?:\n  lathe ", cli.run(*verb, "--help").stdout)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("frobnicate",), "frobnicate"),
        (("warmup",), "manifest is required"),
        (("warmup", "m.json", "--jobs", 0), "--jobs"),
        (("explain", *PROBLEM, "--target", "sm_70"), "the targets are sm_80"),
        (("explain", "rms_norm", "--dtype", "bf16", "--target", "sm_90"), 'needs "hidden"'),
        (("explain", *PROBLEM, "--target", "sm_80", "--config", "cluster=2"), "no cluster"),
        (("bench", *PROBLEM, "--dx"), 'unknown key "dx"'),
    ],
)
def test_a_wrong_call_exits_with_2(cli, words, message):
    assert message in cli.run(*words, code=2).stderr
    assert message in cli.report(*words, code=2)["error"]


def test_warmup_compiles_once_for_each_target_with_no_gpu(cli):
    words = ("warmup", "--target", "sm_90", cli.manifest(ENTRY), "--target", "SM_80", "-j", 2)
    first = cli.report(*words, "--cache-dir", "baked")
    assert first["kernels"] == first["compiled"] == len({e["key"] for e in first["entries"]}) >= 4
    assert first["targets"] == ["sm_80", "sm_90"] and first["cached"] == first["failed"] == 0
    assert first["entries"][0]["op"] == "rms_norm"
    assert first["entries"][0]["name"].startswith("rms_norm_hidden4096_bf16")

    (cli.folder / "baked").rename(cli.folder / "cache")
    again = cli.run(*words, LATHE_NVRTC_LIBRARY="none")
    assert f"0 compiled, {first['kernels']} already cached" in again.stdout
    assert f"[{'#' * 20}] {first['kernels']}/{first['kernels']}" in again.stderr


def test_warmup_reads_standard_input_and_defaults_to_the_gpus_present(cli):
    text = json.dumps({"version": 1, "ops": [ENTRY | {"hidden": 64}]})
    assert "--target sm_90" in cli.run("warmup", "-", stdin=text, code=1).stderr
    cli.emulate()
    assert cli.report("warmup", "-", stdin=text)["targets"] == ["sm_80", "sm_90"]


def test_the_emulators_output_is_never_taken_for_a_cubin(cli):
    words = ("warmup", cli.manifest(ENTRY | {"hidden": 64}), "--target", "sm_90")
    real = dict(cli.environment)
    cli.emulate()
    cli.run(*words)
    cli.environment = real
    assert cli.report(*words)["cached"] == 0


def test_warmup_fails_without_a_compiler_or_a_writable_cache(cli):
    words = ("warmup", cli.manifest(ENTRY | {"hidden": 64}), "--target", "sm_90")
    assert "no usable NVRTC" in cli.run(*words, code=1, LATHE_NVRTC_LIBRARY="none").stderr
    assert "is not NVRTC" in cli.run(*words, code=1, LATHE_NVRTC_LIBRARY="libm.so.6").stderr
    assert "cannot create" in cli.run(*words, "--cache-dir", "manifest.json", code=1).stderr


def test_processes_may_start_together_on_a_folder_that_does_not_exist(cli):
    words = (
        "warmup",
        cli.manifest(ENTRY | {"hidden": 64}),
        "--target",
        "sm_90",
        "--cache-dir",
        "a/b/c",
    )
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda _: cli.run(*words), range(16)))
    assert not any("warning" in result.stderr for result in results)
    files = [path for path in (cli.folder / "a").rglob("*") if path.is_file()]
    assert cli.report(*words)["cached"] == len(files) > 0


def test_explain(cli):
    words = ("explain", *PROBLEM, "--residual", "--target", "sm_90")
    assert re.search(r"\d+ registers, 0 bytes of spills", cli.run(*words).stdout)
    assert "__global__" not in cli.run(*words).stdout
    assert ".hidden = 4096" in cli.run(*words, "--source").stdout
    report = cli.report(*words)
    assert report["problem"]["residual"] is True and report["kernels"][0]["shared_bytes"] > 0
    forced = cli.report(*words, "--config", report["configs"][-1], "--plan-only")
    assert forced["kernels"][0]["key"] != report["kernels"][0]["key"]


def test_bench_and_its_sweep(cli):
    assert "no CUDA driver" in cli.run("bench", *SMALL, code=1).stderr
    cli.emulate()
    assert "x floor" in cli.run("bench", *SMALL).stdout
    report = cli.report("bench", *SMALL, "--sweep")
    assert {r["config"] for r in report["sweep"]} == set(cli.report("explain", *SMALL)["configs"])
    assert all(r["correct"] and r["us"] > 0 for r in report["sweep"])
    assert report["bytes"] == 2 * 3 * 64 * 2


def test_doctor(cli):
    report = cli.report("doctor")
    assert "LATHE_CUDA_LIBRARY" in report["driver"]["problem"]
    assert report["can_bake"] and not report["can_run"] and "sm_90" in report["nvrtc"]["targets"]
    assert "pip install" in cli.run("doctor", code=1, LATHE_NVRTC_LIBRARY="none").stdout
    assert "not a driver" in cli.run("doctor", LATHE_CUDA_LIBRARY="libm.so.6").stdout
    cli.emulate()
    assert [gpu["target"] for gpu in cli.report("doctor")["gpus"]] == ["sm_90", "sm_80"]
    assert "capability 7.5" in cli.run("doctor", code=1, LATHE_EMULATED_GPUS="75:40").stdout
    assert "did not start" in cli.run("doctor", LATHE_EMULATED_GPUS="none").stdout


def test_settings_from_the_environment(cli):
    def cache(code=0, **environment):
        unset = {"LATHE_CACHE_DIR": None, "XDG_CACHE_HOME": None, "HOME": None}
        return cli.report("doctor", code=code, **(unset | environment))["cache"].get("path")

    home = str(cli.folder)
    assert cache(HOME=home) == f"{home}/.cache/lathe"
    assert cache(HOME=home, XDG_CACHE_HOME=f"{home}/x") == f"{home}/x/lathe"
    assert cache(HOME=home, LATHE_CACHE_DIR="here") == f"{home}/here"
    assert cache(code=1) is None
    assert cli.report("doctor", LATHE_JIT="OFF")["jit"] is False
    assert "LATHE_JIT must be on or off" in cli.run("doctor", code=2, LATHE_JIT="of").stderr
    assert "LATHE_LOG must be" in cli.run("doctor", code=2, LATHE_LOG="loud").stderr
    assert (
        "info: compiled" in cli.run("explain", *SMALL, "--target", "SM_90", LATHE_LOG="info").stderr
    )


def test_the_c_example(cli, pytestconfig):
    assert "no CUDA driver" in cli.run(program="example_rms_norm", code=77).stderr
    cli.emulate()
    cli.run("warmup", pytestconfig.rootpath / "config/example.json", "--target", "sm_90")
    output = cli.run(program="example_rms_norm", LATHE_JIT="off", LATHE_EMULATED_GPUS="90:4").stdout
    assert "graph: 131072 of 131072" in output and ", 0 compiled" in output


# The emulated NVRTC knows sm_130 but not sm_140, and lathe knows neither.
@pytest.mark.parametrize("card", [87, 103, 110, 121, 130, 140])
def test_a_card_serves_from_what_was_baked_for_its_name(cli, card):
    cli.emulate()
    cli.run("explain", *SMALL, "--target", f"sm_{card}")
    report = cli.report("bench", *SMALL, LATHE_EMULATED_GPUS=f"{card}:4", LATHE_LOG="info")
    assert report["correct"]


def test_a_card_stands_in_for_another(cli):
    cli.emulate()
    own_key = cli.report("explain", *SMALL, "--target", "sm_80")["kernels"][0]["key"]
    as_ampere = {"LATHE_PLAN_AS": "sm_80 on sm_90", "LATHE_EMULATED_GPUS": "90:4"}
    assert cli.report("explain", *SMALL, **as_ampere)["kernels"][0]["key"] != own_key
    report = cli.report("bench", *SMALL, **as_ampere)
    assert report["correct"] and report["target"] == "sm_80"
    for text, cause in [("sm_80", "not like"), ("sm_100 on sm_120", "cannot stand in")]:
        assert cause in cli.run("explain", *SMALL, code=2, LATHE_PLAN_AS=text).stderr


def test_the_library_exports_its_api_alone_and_links_to_no_cuda(cli, pytestconfig):
    def output(*command):
        return subprocess.check_output([*command, cli.build / "lib/liblathe.so"], text=True)

    exported = {line.split()[-1] for line in output("nm", "-D", "--defined-only").splitlines()}
    headers = "".join(p.read_text() for p in (pytestconfig.rootpath / "include/lathe").iterdir())
    assert exported == set(
        re.findall(r"^LATHE_(?:API|VIEW) [^(]*?(lathe_\w+)\(", headers, re.MULTILINE)
    )
    assert not re.search(r"NEEDED.*(cuda|nvrtc)", output("readelf", "-d"))


def test_the_c_example_of_a_whole_layer(cli):
    assert "no CUDA driver" in cli.run(program="example_qwen3_next_layer", code=77).stderr
    cli.emulate()
    assert "prefill 0.00" in cli.run(16, program="example_qwen3_next_layer").stdout
