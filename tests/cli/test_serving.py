"""Baked caches, layers, recording, tuning files, and users' templates in manifests."""

import json
import os
import resource
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

EXAMPLE = {"op": "rms_norm", "hidden": 4096, "dtype": "fp32"}
MHC = {"op": "mhc_fused", "hidden": 264, "dtype": "bf16"}
# The planner's clusters are powers of two, so this can only come from a tuning file.
TUNED = "single=1,splits=3"
NOBODY = 65534


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_moved_read_only_cache_serves_another_user_with_no_home_and_no_compiler(cli):
    cli.emulate()
    cli.run("warmup", cli.manifest(EXAMPLE))
    with tempfile.TemporaryDirectory() as name:
        tree = Path(name)
        tree.chmod(0o755)
        shutil.move(cli.folder / "cache", tree / "baked")
        shutil.copytree(cli.build / "lib", tree / "lib", symlinks=True)
        (tree / "bin").mkdir()
        program = shutil.copy(cli.build / "bin/example_rms_norm", tree / "bin")
        subprocess.run(["chmod", "-R", "a+rX,a-w", tree / "baked"], check=True)
        before = files_of(tree / "baked")
        environment = {
            "LATHE_CACHE_DIR": str(tree / "baked"),
            "LATHE_CUDA_LIBRARY": str(tree / "lib/liblathe_emulator.so"),
            "LATHE_NVRTC_LIBRARY": "none.so",
        }
        user = NOBODY if os.getuid() == 0 else None
        result = subprocess.run(
            [program], env=environment, user=user, capture_output=True, text=True
        )
        assert (result.returncode, result.stderr) == (0, "") and "0 compiled" in result.stdout
        assert files_of(tree / "baked") == before


def test_layers_are_read_and_only_the_top_is_written(cli):
    cli.emulate()
    cli.run("warmup", cli.manifest(EXAMPLE), "--cache-dir", "lower")
    before = files_of(cli.folder / "lower")
    layers = {"LATHE_CACHE_LAYERS": "absent::lower"}
    assert "0 compiled" in cli.run(program="example_rms_norm", LATHE_JIT="off", **layers).stdout
    assert not (cli.folder / "cache").exists()
    report = cli.report("warmup", cli.manifest(EXAMPLE | {"hidden": [4096, 8]}), **layers)
    assert (
        report["cached"] > 0
        and report["compiled"] == len([*(cli.folder / "cache").rglob("*.kernel")]) > 0
    )
    cli.run("cache", "clear", **layers)
    assert files_of(cli.folder / "lower") == before


def test_a_miss_holds_the_manifest_that_mends_it(cli):
    cli.emulate()
    message = cli.run(program="example_rms_norm", LATHE_JIT="off", code=1).stderr
    cli.run("warmup", "-", stdin=message[message.index("{") :])
    cli.run(program="example_rms_norm", LATHE_JIT="off")


def test_processes_record_into_one_manifest(cli):
    cli.emulate()

    def run(i):
        words = ("bench", "rms_norm", "--hidden", 8 + 8 * (i % 4), "--dtype", "bf16")
        return cli.run(*words, LATHE_RECORD="new/used.json").stderr

    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(run, range(8)))
    entries = json.loads((cli.folder / "new/used.json").read_text())["ops"]
    assert sorted(entry["hidden"] for entry in entries) == [8, 16, 24, 32]
    assert cli.report("warmup", "new/used.json")["cached"] >= 4


def test_recording_never_overwrites_another_kind_of_file(cli):
    cli.emulate()
    (cli.folder / "notes.txt").write_text("mine")
    for path, cause in [("notes.txt", "no manifest"), (".", "no plain file")]:
        assert cause in cli.run(program="example_rms_norm", LATHE_RECORD=path).stderr
    assert (cli.folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ('{"Version": "1", "OPS": [{"OP": "beam_reset"}], "_limit": Infinity}', ""),
        ('\ufeff{"version": 1, "templates": []}\r\n', ""),
        (json.dumps({"version": 1, "ops": [EXAMPLE | {"hidden": [8] * 10000}]}), "than 10000"),
        ('{"version": 1, "ops": []}'.encode("utf-16"), "saved as UTF-8"),
    ],
    ids=["letter-case", "bom", "full", "utf16"],
)
def test_recording_leaves_a_manifest_readable_and_private(cli, text, warning):
    cli.emulate()
    path = cli.manifest(text)
    path.chmod(0o600)
    before = path.read_bytes()
    (cli.folder / "link.json").symlink_to(path)
    errors = cli.run(program="example_rms_norm", LATHE_RECORD="link.json").stderr
    assert warning in errors and bool(warning) == bool(errors) == (path.read_bytes() == before)
    assert path.stat().st_mode & 0o777 == 0o600 and (cli.folder / "link.json").is_symlink()
    if not warning:
        assert b"4096" in path.read_bytes()
        assert cli.report("warmup", path, "--target", "sm_90")["cached"] > 0


def tuning_with(**changes):
    entry = {"target": "sm_90", "problem": MHC | {"tokens": 8}, "config": TUNED}
    return json.dumps({"version": 1, "entries": [entry | changes]}, indent=1)


def is_tuned(cli, tokens, *words, target="sm_90", **options):
    problem = ("mhc_fused", "--hidden", 264, "--dtype", "bf16", "--tokens", tokens)
    report = cli.report("explain", *problem, "--target", target, "--plan-only", *words, **options)
    assert ("splits=3,single=1" in report["config"]) == (report["origin"] == "tuned")
    return report["origin"] == "tuned"


@pytest.mark.parametrize(
    "content",
    [
        tuning_with().encode(),
        b"\xef\xbb\xbf/* mine */" + tuning_with(us=float("inf")).replace("\n", "\r\n").encode(),
        tuning_with(target="SM_90", problem=MHC | {"tokens": 7.0, "dtype": "bfloat16"}).encode(
            "utf-16"
        ),
    ],
    ids=["clean", "bom-crlf-infinity", "utf16-spellings"],
)
def test_a_tuned_config_serves_its_sizes_and_target_alone(cli, content):
    (cli.folder / "tuning.json").write_bytes(content)
    tuned = [is_tuned(cli, tokens, "--tuning", "tuning.json") for tokens in (4, 5, 8, 9)]
    assert tuned == [False, True, True, False]
    assert is_tuned(cli, 8, LATHE_TUNING="tuning.json")
    assert not is_tuned(cli, 8, target="sm_100", LATHE_TUNING="tuning.json")


def test_warmup_bakes_tuned_kernels_too(cli):
    (cli.folder / "tuning.json").write_text(tuning_with())
    words = ("warmup", cli.manifest(MHC), "--target", "sm_90", "--check")
    plain, tuned = (
        {entry["name"] for entry in cli.report(*words, code=1, **tuning)["entries"]}
        for tuning in ({}, {"LATHE_TUNING": "tuning.json"})
    )
    assert (
        "mhc_fused_hidden264_streams4_bf16_splits3_single_ahead1_partial_sets2" in tuned - plain
        and plain < tuned
    )


def test_a_bad_tuning_file_is_named_and_an_outdated_config_is_passed_over(cli):
    def doctor(text, code):
        (cli.folder / "tuning.json").write_text(text)
        return cli.run("doctor", LATHE_TUNING="tuning.json", code=code).stderr

    assert 'tuning.json: entries[0]: unknown key "confg"; did you mean "config"' in doctor(
        tuning_with(confg=1), 2
    )
    assert "reads versions 1 to 2" in doctor('{"version": 3}', 2)
    assert "entries[0] is passed over" in doctor(tuning_with(config="gone=1"), 0)
    assert "cannot be tuned" in doctor(tuning_with(problem=MHC | {"batch_invariant": True}), 0)
    assert (
        "absent.json: No such file" in cli.run("doctor", LATHE_TUNING="absent.json", code=2).stderr
    )


def test_tune_writes_a_file_that_is_read(cli):
    cli.emulate()
    words = (
        "tune",
        cli.manifest({"op": "rms_norm", "hidden": 8, "dtype": "bf16"}),
        "--sizes",
        "1,3",
    )
    assert "cannot write" in cli.run(*words, "-o", "absent/tuning.json", code=2).stderr
    assert "2 problems" in cli.run(*words, "-o", "tuning.json", LATHE_TUNING="tuning.json").stdout
    entries = json.loads((cli.folder / "tuning.json").read_text())["entries"]
    assert [entry["problem"]["rows"] for entry in entries] == [1, 3]
    assert all(0 < entry["us"] <= entry["planner_us"] for entry in entries)
    assert cli.run("doctor", LATHE_TUNING="tuning.json").stderr == ""


def test_tune_replaces_a_file_whole_or_not_at_all(cli):
    cli.emulate()
    path = cli.folder / "tuning.json"
    path.write_text(tuning_with())
    path.chmod(0o640)
    (cli.folder / "link.json").symlink_to(path)
    # It has nothing to time, so the output is the only file that is written.
    words = ("tune", cli.manifest(EXAMPLE | {"batch_invariant": True}), "-o", "link.json")

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))

    assert "File too large" in cli.run(*words, code=1, prepare=fill_the_disk).stderr
    assert path.read_text() == tuning_with() and not [*cli.folder.glob("*.tmp")]
    cli.run(*words)
    assert json.loads(path.read_text())["entries"] == [] and path.stat().st_mode & 0o777 == 0o640
    assert "no plain file" in cli.run(*words[:-1], ".", code=2).stderr


def template_report(cli, code=0, **changes):
    folder = cli.folder / "k\u00e9rnels"
    folder.mkdir(exist_ok=True)
    source = '#include <size.h>\nextern "C" __global__ void fill(float* p) { p[N] = SIZE * TOP; }'
    (folder / "fill.cu").write_text(source)
    entry = {
        "entry": "fill",
        "path": "k\u00e9rnels/fill.cu",
        "headers": [{"name": "size.h", "text": "#define SIZE 2"}],
        "constants": [
            {"name": "N", "type": "INT32", "value": [1, 2.0, "3"]},
            {"name": "TOP", "type": "float", "value": float("inf")},
        ],
    }
    text = json.dumps({"version": 1, "templates": [entry | changes]}, ensure_ascii=False)
    return cli.report("warmup", cli.manifest(text.encode("utf-16")), "--target", "sm_90", code=code)


def test_templates_in_a_manifest(cli):
    assert template_report(cli)["compiled"] == 3 and template_report(cli)["cached"] == 3
    log = template_report(cli, 1, headers=[{"name": "size.h", "text": ""}])["entries"][0]["error"]
    assert '(2): error: identifier "SIZE" is undefined' in log
    assert (
        'no extern "C" __global__ function fil'
        in template_report(cli, 1, entry="fil")["entries"][0]["error"]
    )
    number = {"name": "N", "type": "int32"}
    for changes, message in [
        ({"path": "absent.cu"}, "absent.cu: No such file"),
        ({"header": []}, 'templates[0]: unknown key "header"; did you mean "headers"'),
        ({"constants": [number | {"value": "1; int x"}]}, 'constants[0]: "value" is'),
        ({"constants": [number | {"value": [*range(50)]}] * 2}, "more than 2000 kernels"),
    ]:
        assert message in template_report(cli, 2, **changes)["error"]
