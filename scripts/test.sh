#!/usr/bin/env bash
# Installs what is missing, builds, and runs every test: on a GPU where there is one, and under the
# emulator in any case.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD

scripts/setup.sh --dev
# So the wheel does not compile the library a second time.
export CXX=${CXX:-c++} CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_DIR=$root/build/ccache
cmake -S . -B build -DLATHE_TESTS=ON -DLATHE_WERROR=ON
cmake --build build --parallel "$(nproc)"
ctest --test-dir build --parallel "$(nproc)" --output-on-failure
grep -hE '^(Running on|SKIPPED)' build/Testing/Temporary/LastTest.log | sort -u

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export LATHE_CACHE_DIR=$scratch/cache

echo "Building the wheel, and warming a cache with it in a fresh environment"
.venv/bin/pip wheel -q --no-deps --wheel-dir "$scratch" -Cbuild-dir=build/wheel -Ccmake.define.LATHE_WERROR=ON .
wheel=$(echo "$scratch"/lathe_kernels-*-cp310-abi3-*.whl)
python3 -m venv "$scratch/fresh"
"$scratch/fresh/bin/pip" install -q "${wheel}[cu13]"
(
  cd "$scratch"
  fresh/bin/lathe warmup "$root/config/example.json" --target sm_90
  fresh/bin/python - "$root/config/example.json" <<'PYTHON'
import sys
import lathe

report = lathe.warmup(sys.argv[1], targets="sm_90")
assert report["cached"] == report["kernels"] > 0, report
assert sys.prefix + "/lib" in open("/proc/self/maps").read().split("libnvrtc.so")[0].splitlines()[-1]
PYTHON
)

.venv/bin/pip install -q --force-reinstall --no-deps "$wheel"
.venv/bin/pytest --numprocesses auto --maxprocesses 4 tests/cli tests/python
for release in old newest; do
  PYTHONPATH=.venv/others/transformers-$release .venv/bin/pytest tests/python/test_patch_safety.py
done
