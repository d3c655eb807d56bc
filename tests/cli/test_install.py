"""The installed tree, after it has been moved, and the packages."""

import os
import subprocess

import pytest

PROGRAM = """#include <lathe/lathe.h>
#include <stdio.h>
int main(void) { return puts(lathe_status_name(LATHE_ERROR_NOT_CACHED)) < 0; }
"""
PROJECT = """cmake_minimum_required(VERSION 3.22)
project(user C)
find_package(lathe 0.1 REQUIRED)
add_executable(user user.c)
target_link_libraries(user lathe::lathe)
"""


def run(*words, **environment):
    return subprocess.check_output([*map(str, words)], env=os.environ | environment, text=True)


@pytest.fixture
def tree(cli):
    run("cmake", "--install", cli.build, "--prefix", cli.folder / "installed")
    (cli.folder / "user.c").write_text(PROGRAM)
    return (cli.folder / "installed").rename(cli.folder / "moved")


def test_the_command_finds_its_library(tree):
    assert f"liblathe.so.0 => {tree}/" in run("ldd", tree / "bin/lathe")


def test_a_cmake_project_builds_against_it(cli, tree):
    (cli.folder / "CMakeLists.txt").write_text(PROJECT)
    run("cmake", "-S", cli.folder, "-B", cli.folder / "out", f"-DCMAKE_PREFIX_PATH={tree}")
    run("cmake", "--build", cli.folder / "out")
    assert run(cli.folder / "out/user") == "not_cached\n"


def test_a_c99_program_builds_with_pkg_config(cli, tree):
    folder = next(tree.rglob("pkgconfig"))
    flags = run("pkg-config", "--cflags", "--libs", "lathe", PKG_CONFIG_PATH=str(folder)).split()
    program = cli.folder / "user"
    run("cc", "-std=c99", "-pedantic", "-Wall", "-Werror", f"{program}.c", *flags, "-o", program)
    assert run(program, LD_LIBRARY_PATH=str(folder.parent)) == "not_cached\n"


def test_cpack_makes_an_archive_and_a_deb(cli):
    run("cpack", "--config", cli.build / "CPackConfig.cmake", "-B", cli.folder)
    (archive,), (deb,) = cli.folder.glob("*.tar.gz"), cli.folder.glob("*.deb")
    for listing in (run("tar", "-tf", archive), run("dpkg-deb", "-c", deb)):
        assert "/bin/lathe" in listing and "/liblathe.so.0" in listing and "/lathe.h" in listing
