// The C API, wrapped for tests.
#pragma once

#include <set>
#include <string>
#include <thread>
#include <vector>

#include "base/json.h"
#include "lathe/lathe.h"

namespace lathe::test {

// Throws with the library's message.
void require_ok(lathe_status status);

class Context {
 public:
  // A null folder means the one that the environment names.
  explicit Context(const char* cache_dir = nullptr, lathe_jit jit = LATHE_JIT_ON,
                   const char* max_size = nullptr);
  explicit Context(const std::string& cache_dir, lathe_jit jit = LATHE_JIT_ON)
      : Context(cache_dir.c_str(), jit) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() { lathe_context_destroy(handle_); }

  operator lathe_context*() const { return handle_; }
  lathe_counters counters() const;
  const std::string& log() const { return log_; }
  std::size_t logging_threads() const { return logging_threads_.size(); }

  Json warm_up(const Json& ops, const std::vector<const char*>& targets) const;
  Json explain(const Json& problem, const char* target, const char* config = nullptr,
               bool plan_only = true) const;

 private:
  lathe_context* handle_ = nullptr;
  std::string log_;
  std::set<std::thread::id> logging_threads_;
};

}  // namespace lathe::test
