#!/usr/bin/env bash
# Runs the linters, after scripts/test.sh has set up .venv and build/. With --fix, only formats.
set -euo pipefail
cd "$(dirname "$0")/.."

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
.venv/bin/mypy

tidy() { xargs -P "$(nproc)" -I {} clang-tidy --quiet {} "$@" 2> >(grep -v 'generated\.$' >&2); }
sources '*.c' '*.cpp' ':!python' | tidy -p build --extra-arg=-Wno-unknown-warning-option
sources 'python/*.cpp' | tidy -p build/wheel --extra-arg=-Wno-unknown-warning-option
# Kernels are checked as the emulator compiles them, which leaves out the real ptx.cuh's assembly.
sources '*.cuh' ':!kernel_sources/common/ptx.cuh' |
  tidy -- -x c++ -std=c++20 -Wall -Itests/emulator -Ikernel_sources
echo "The linters found nothing."
