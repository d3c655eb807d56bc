// The functions of lathe/tools.h, behind the C border.
#pragma once

#include "lathe/tools.h"
#include "ops/core/serving.h"
#include "tools/documents/json.h"

namespace lathe::tools {

Json list_ops();
Json warm_up(ops::Context& context, const lathe_warmup_args& args);
Json prepare(ops::Context& context, const lathe_prepare_args& args);
Json explain(ops::Context& context, const lathe_explain_args& args);
Json bench(ops::Context& context, const lathe_bench_args& args);
// Of one config in a report of bench: its time behind a producer, where that was taken.
double time_in_a_model(const Json& result);
Json tune(ops::Context& context, const lathe_tune_args& args);
Json model_manifest(const lathe_model_args& args);
Json manage_cache(const jit::Settings& settings, const lathe_cache_args& args);
Json doctor(const jit::Settings& settings);

}  // namespace lathe::tools
