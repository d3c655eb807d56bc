// The functions of lathe/tools.h, behind the C border.
#pragma once

#include "jit/runtime.h"
#include "lathe/tools.h"
#include "ops/tooling/json.h"

namespace lathe::tooling {

Json warm_up(jit::Runtime& runtime, const lathe_warmup_args& args);
Json explain(jit::Runtime& runtime, const lathe_explain_args& args);
Json bench(jit::Runtime& runtime, const lathe_bench_args& args);
Json tune(jit::Runtime& runtime, const lathe_tune_args& args);
Json model_manifest(const lathe_model_args& args);
Json manage_cache(const jit::Settings& settings, const lathe_cache_args& args);
Json doctor(const jit::Settings& settings);

}  // namespace lathe::tooling
