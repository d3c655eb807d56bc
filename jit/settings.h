// A context's settings: its options first, then the environment, then the defaults.
#pragma once

#include <optional>

#include "cache/store.h"
#include "lathe/core.h"

namespace lathe::jit {

constexpr std::uint64_t kNoLimit = ~std::uint64_t{0};

struct Settings {
  std::optional<cache::Store> store;
  bool jit = true;
  lathe_log_level log_level = LATHE_LOG_WARNING;
  lathe_log_callback log = nullptr;
  void* log_user = nullptr;
  std::uint64_t max_cache_bytes = kNoLimit;
  std::vector<cache::Store> layers = {};
  std::filesystem::path record = {};
  std::filesystem::path tuning = {};
};

Settings resolve_settings(const lathe_context_options& options);

const char* name_of(lathe_log_level level);

}  // namespace lathe::jit
