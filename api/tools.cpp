#include "tools/tools.h"

#include <cstdlib>
#include <cstring>
#include <new>

#include "api/border.h"

namespace {

using lathe::api::checked;
using lathe::api::required;
namespace tools = lathe::tools;

template <class Tool>
lathe_status report_of(const char* function, char** report, const Tool& tool) {
  return lathe::api::guarded(function, [&] {
    required(report, "report") = nullptr;
    // A path need not be UTF-8.
    *report = ::strdup(tool().dump(2, ' ', false, lathe::Json::error_handler_t::replace).c_str());
    if (*report == nullptr) throw std::bad_alloc();
  });
}

lathe::ops::Context& context_of(lathe_context* context) { return required(context, "context"); }

}  // namespace

void lathe_free(char* report) { std::free(report); }

lathe_status lathe_list_ops(char** report) {
  return report_of("list_ops", report, tools::list_ops);
}

lathe_status lathe_warmup(lathe_context* context, const lathe_warmup_args* args, char** report) {
  return report_of("warmup", report,
                   [&] { return tools::warm_up(context_of(context), checked(args, "args")); });
}

lathe_status lathe_prepare(lathe_context* context, const lathe_prepare_args* args, char** report) {
  return report_of("prepare", report,
                   [&] { return tools::prepare(context_of(context), checked(args, "args")); });
}

lathe_status lathe_explain(lathe_context* context, const lathe_explain_args* args, char** report) {
  return report_of("explain", report,
                   [&] { return tools::explain(context_of(context), checked(args, "args")); });
}

lathe_status lathe_bench(lathe_context* context, const lathe_bench_args* args, char** report) {
  return report_of("bench", report,
                   [&] { return tools::bench(context_of(context), checked(args, "args")); });
}

lathe_status lathe_tune(lathe_context* context, const lathe_tune_args* args, char** report) {
  return report_of("tune", report,
                   [&] { return tools::tune(context_of(context), checked(args, "args")); });
}

lathe_status lathe_model_manifest(const lathe_model_args* args, char** manifest) {
  return report_of("model_manifest", manifest,
                   [&] { return tools::model_manifest(checked(args, "args")); });
}

lathe_status lathe_cache(lathe_context* context, const lathe_cache_args* args, char** report) {
  return report_of("cache", report, [&] {
    return tools::manage_cache(context_of(context).runtime.binaries().settings(),
                               checked(args, "args"));
  });
}

lathe_status lathe_doctor(lathe_context* context, char** report) {
  return report_of("doctor", report, [&] {
    return tools::doctor(context_of(context).runtime.binaries().settings());
  });
}
