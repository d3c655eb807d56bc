#include "tests/support/context.h"

#include <stdexcept>

namespace lathe::test {
namespace {

Json take_report(char* text) {
  Json report = Json::parse(text);
  lathe_free(text);
  return report;
}

}  // namespace

void require_ok(lathe_status status) {
  if (status != LATHE_OK) {
    throw std::runtime_error(std::string(lathe_status_name(status)) + ": " + lathe_last_error());
  }
}

Context::Context(const char* cache_dir, lathe_jit jit, const char* max_size) {
  const auto keep = [](void* user, lathe_log_level /*level*/, const char* message) {
    auto& context = *static_cast<Context*>(user);
    context.log_.append(message).append("\n");
    context.logging_threads_.insert(std::this_thread::get_id());
  };
  const lathe_context_options options{
      sizeof(options), cache_dir, jit,     LATHE_LOG_DEBUG, keep, this,
      max_size,        nullptr,   nullptr, nullptr};
  require_ok(lathe_context_create(&options, &handle_));
}

lathe_counters Context::counters() const {
  lathe_counters counters{};
  counters.struct_size = sizeof(counters);
  require_ok(lathe_get_counters(handle_, &counters));
  return counters;
}

Json Context::warm_up(const Json& ops, const std::vector<const char*>& targets) const {
  const std::string text = Json{{"version", 1}, {"ops", ops}}.dump();
  const lathe_manifest manifest{nullptr, text.c_str()};
  const lathe_warmup_args args{sizeof(args), &manifest, 1, targets.data(), targets.size(), 0,
                               nullptr,      nullptr,   0};
  char* report = nullptr;
  require_ok(lathe_warmup(handle_, &args, &report));
  return take_report(report);
}

Json Context::explain(const Json& problem, const char* target, const char* config,
                      bool plan_only) const {
  const std::string text = problem.dump();
  const lathe_explain_args args{sizeof(args), text.c_str(), target, config, 0, plan_only};
  char* report = nullptr;
  require_ok(lathe_explain(handle_, &args, &report));
  return take_report(report);
}

}  // namespace lathe::test
