// Where cubins come from: the disk cache, or the compiler. Nothing here needs a GPU.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "jit/settings.h"
#include "jit/source.h"

namespace lathe::jit {

struct Counters {
  std::atomic<std::uint64_t> memory_hits = 0;
  std::atomic<std::uint64_t> disk_hits = 0;
  std::atomic<std::uint64_t> compiles = 0;
  std::atomic<std::uint64_t> cache_errors = 0;
};

struct Binary {
  cache::Entry entry;
  bool compiled = false;
  std::string store_error;  // why a compiled one is not on disk
};

class Binaries {
 public:
  explicit Binaries(Settings settings) : settings_(std::move(settings)) {}

  const Settings& settings() const { return settings_; }
  Counters& counters() const { return counters_; }

  // Hands `load` a cached cubin that this driver can take, without opening NVRTC. One that `load`
  // refuses counts as a cache error. With none, it returns false, or fails if the JIT is off.
  bool serve_cached(const Source& source, int driver_major,
                    const std::function<void(const cache::Entry&)>& load);
  // Stores the new cubin too, within the cache's size limit.
  cache::Entry compile_to_serve(const Source& source, int driver_major);

  // For tools: the cubin of the installed compiler, or with none installed any cached one.
  // It compiles even when the JIT is off.
  Binary bake(const Source& source, int driver_major);

  // Whether `serve_cached` would find it.
  bool has(const Source& source, int driver_major);

  void log(lathe_log_level level, const std::string& message);

 private:
  bool use_stored(const cache::Store& store, const Source& source,
                  const std::function<bool(cache::CompilerVersion)>& suits,
                  const std::function<void(const cache::Entry&)>& use);
  bool use_cached(const Source& source, const std::function<bool(cache::CompilerVersion)>& suits,
                  const std::function<void(const cache::Entry&)>& use);
  Binary compile_and_store(const Source& source, int driver_major);
  void enforce_limit(std::uint64_t written_bytes);
  void note_cache_error(const std::exception& error);

  Settings settings_;
  mutable Counters counters_;
  std::atomic<std::uint64_t> stored_bytes_ = 0;  // by compile_to_serve
  std::mutex log_mutex_;
};

}  // namespace lathe::jit
