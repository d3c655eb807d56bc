"""`lathe cache`, and the size limit."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def entries(cli):
    """The files of a warmed cache, the least recently used first."""
    manifest = cli.manifest({"op": "rms_norm", "hidden": [64, 128, 256, 512], "dtype": "bf16"})
    cli.run("warmup", manifest, "--target", "sm_90")
    paths = sorted((cli.folder / "cache").rglob("*.kernel"))
    for age, path in enumerate(paths):
        os.utime(path, (1000 + age, 1000))
    return paths


def listed(cli):
    return [Path(entry["path"]) for entry in cli.report("cache", "list")["entries"]]


def test_list_and_stats_describe_the_entries_and_do_not_use_them(cli, entries):
    stats = cli.report("cache", "stats")
    assert stats["kernels"] == len(entries) >= 4 and stats["max_bytes"] is None
    assert stats["bytes"] == sum(path.stat().st_size for path in entries)
    assert stats["ops"] == {"rms_norm": len(entries)} and stats["targets"] == {
        "sm_90": len(entries)
    }
    assert listed(cli) == entries and entries[0].stat().st_atime == 1000
    assert "rms_norm_hidden256_bf16" in cli.run("cache", "list").stdout
    cli.run("cache", "verify")


def test_verify_names_damaged_entries_and_prune_removes_them(cli, entries):
    entries[0].write_bytes(entries[0].read_bytes()[:-1])
    entries[1].write_bytes(entries[2].read_bytes())
    result = cli.run("cache", "verify", code=1)
    assert str(entries[0]) in result.stdout and str(entries[1]) in result.stdout
    assert cli.report("cache", "prune")["removed"] == 2
    assert sorted(listed(cli)) == entries[2:] and not entries[0].parent.exists()
    cli.run("cache", "verify")


def test_prune_keeps_the_most_recently_used(cli, entries):
    size = sum(path.stat().st_size for path in entries[-2:])
    abandoned, fresh = (Path(f"{entries[-1]}.{number}.tmp") for number in (1, 2))
    abandoned.touch()
    fresh.touch()
    os.utime(abandoned, (1000, 1000))
    cli.run("cache", "prune", "--max-size", size)
    assert listed(cli) == entries[-2:] and fresh.exists() and not abandoned.exists()


def test_clear_touches_nothing_else(cli, entries):
    cache, outside = cli.folder / "cache", cli.folder / "outside"
    name = entries[0].name
    others = [cache / "notes", cache / "v1/notes" / name, cache / "v2" / ("0" * 32) / name]
    others += [entries[0].with_name("notes.1.tmp"), Path(f"{entries[0]}.bak"), outside / name]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (cache / "v1" / ("a" * 32)).symlink_to(outside)
    entries[1].with_name("nvrtc-1.0.kernel").symlink_to(outside / name)
    assert cli.report("cache", "clear")["removed"] == len(entries)
    assert not any(path.exists() for path in entries)
    assert all(path.read_text() == "mine" for path in others)


def test_a_missing_folder_is_empty_and_is_not_made(cli):
    for action in ("list", "stats", "prune", "clear"):
        assert cli.report("cache", action)["kernels"] == 0
    assert not (cli.folder / "cache").exists()


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("2K", 2048), (" 1.5 GiB ", 3 << 29), ("3mb", 3 << 20), ("None", None)],
)
def test_sizes(cli, text, size):
    assert cli.report("cache", "stats", LATHE_CACHE_MAX_SIZE=text)["max_bytes"] == size


def test_only_the_default_folder_has_a_default_limit(cli):
    report = cli.report("cache", "stats", LATHE_CACHE_DIR=None, XDG_CACHE_HOME=str(cli.folder))
    assert report["max_bytes"] == 1 << 30


def test_mistakes_are_named(cli):
    for size in ("-1", "big", "1X", "nan", "1e30"):
        assert "such as 500M" in cli.run("cache", "prune", f"--max-size={size}", code=2).stderr
    assert "purge" in cli.run("cache", "purge", code=2).stderr
    (cli.folder / "cache").write_text("")
    assert "cannot list" in cli.run("cache", "stats", code=1).stderr


def test_verify_fails_on_a_folder_that_does_not_exist(cli):
    assert (
        "typo, which does not exist"
        in cli.run("cache", "verify", "--cache-dir", "typo", code=1).stdout
    )
    assert cli.report("cache", "stats")["exists"] is False
