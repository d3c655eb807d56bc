#!/usr/bin/env bash
# Runs the linters, after scripts/test.sh has set up .venv and build/. With --fix, only formats.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/stage.sh

sources() { git ls-files --cached --others --exclude-standard -- "$@"; }
mapfile -t cpp < <(sources '*.c' '*.cpp' '*.h' '*.cuh')
if [ "${1:-}" = --fix ]; then
  .venv/bin/clang-format -i "${cpp[@]}"
  .venv/bin/ruff format -q
  exit
fi

.venv/bin/clang-format --dry-run --Werror "${cpp[@]}"
.venv/bin/ruff format --check
.venv/bin/ruff check
stage mypy .venv/bin/mypy &
mypy=$!

tidy() { xargs -P "$(nproc)" -I {} .venv/bin/clang-tidy --quiet {} "$@" 2> >(grep -v 'generated\.$' >&2); }
# Files are checked as they are compiled, several as one.
compiled() { sed -nE 's/^ *"file": "(.*)",?$/\1/p' "$1/compile_commands.json" | grep -v /embedded_; }
compiled build | stage "clang-tidy" tidy -p build
compiled build-wheel | grep /_native | stage "clang-tidy on the extension" tidy -p build-wheel
# Kernels are checked as the emulator compiles them, which leaves out the real ptx.cuh's assembly.
# A header that another includes is checked with that one, if its path is absolute.
included=$(git grep --untracked -hoP '^#include "\K.*\.cuh' kernel_sources | sed 's|^|kernel_sources/|')
sources '*.cuh' | grep -vxF "$included" |
  stage "clang-tidy on the kernels" tidy -- -x c++ -std=c++20 -Wall -Wno-unused-const-variable \
    -I"$PWD/tests/emulator" -I"$PWD/kernel_sources"
wait $mypy
echo "The linters found nothing."
