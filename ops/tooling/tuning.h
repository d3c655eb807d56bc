// Tuning files. Version 1:
//
//   {"version": 1, "gpu": NAME, "entries": [
//     {"target": "sm_90", "problem": PROBLEM, "config": TEXT or null, "us": 3.1,
//     "planner_us": 3.4}]}
//
// An entry serves the sizes that round up to the same powers of two as its problem's.
#pragma once

#include "jit/binaries.h"
#include "jit/tuning.h"

namespace lathe::tooling {

constexpr int kTuningVersion = 1;

// Of the file that the settings name. A config that this release does not have costs a warning.
jit::Tuning read_tuning(jit::Binaries& binaries);

}  // namespace lathe::tooling
