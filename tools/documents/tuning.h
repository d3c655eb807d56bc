// Tuning files. Version 2:
//
//   {"version": 2, "gpu": NAME, "entries": [
//     {"target": "sm_90", "problem": PROBLEM, "config": TEXT or null, "gain": 0.09,
//      "us": 3.1, "planner_us": 3.4}]}
//
// A size of the problem is a range, as in "rows": [33, 512], or a number, which serves all that
// round up to the same power of two. Of several entries that serve a call, the first counts.
// "gain" is the share of the time that the config saves. It and the two times are for people, and
// may be left out. Version 1 had neither ranges nor "gain".
#pragma once

#include "jit/binaries.h"
#include "ops/core/tuning.h"

namespace lathe::tools {

constexpr int kTuningVersion = 2;

// Of the file that the settings name. A config that this release does not have costs a warning.
ops::Tuning read_tuning(jit::Binaries& binaries);

// Of config/tuning, which is embedded at build time.
const ops::Tuning& shipped_tuning();

// With a line for each entry.
void write_tuning(const std::filesystem::path& path, const Json& document);

}  // namespace lathe::tools
