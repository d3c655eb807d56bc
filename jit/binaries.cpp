#include "jit/binaries.h"

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "base/error.h"
#include "cache/inventory.h"
#include "jit/compiler.h"

namespace lathe::jit {
namespace {

bool loads_on(cache::CompilerVersion compiler, int driver_major) {
  return compiler.major <= static_cast<unsigned>(driver_major);
}

}  // namespace

bool Binaries::serve_cached(const Source& source, int driver_major,
                            const std::function<void(const cache::Entry&)>& load) {
  const auto suits = [&](cache::CompilerVersion by) { return loads_on(by, driver_major); };
  if (use_cached(source, suits, load)) return true;
  if (!settings_.jit) {
    fail(LATHE_ERROR_NOT_CACHED, "the JIT is off, and ",
         settings_.store ? settings_.store->directory().string() : "the cache", " has no ",
         source.name, " for ", source.architecture->name, " and CUDA ", driver_major);
  }
  return false;
}

cache::Entry Binaries::compile_to_serve(const Source& source, int driver_major) {
  Binary binary = compile_and_store(source, driver_major);
  if (binary.store_error.empty()) enforce_limit(binary.entry.binary.size());
  return std::move(binary.entry);
}

// Looking at every file is slow, so it waits for a sixteenth of the limit, but for the first time.
void Binaries::enforce_limit(std::uint64_t written_bytes) {
  const std::uint64_t limit = settings_.max_cache_bytes;
  if (limit == kNoLimit) return;
  const std::uint64_t step = limit / 16 + 1;
  const std::uint64_t before = stored_bytes_.fetch_add(written_bytes);
  if (before != 0 && before / step == (before + written_bytes) / step) return;
  try {
    cache::trim(*settings_.store, limit);
  } catch (const std::runtime_error& error) {
    note_cache_error(error);
  }
}

Binary Binaries::bake(const Source& source, int driver_major) {
  std::optional<cache::CompilerVersion> installed;
  try {
    installed = nvrtc(driver_major, *source.architecture).version;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // On a miss, compile_and_store reports it.
  }
  const auto suits = [&](cache::CompilerVersion by) {
    return installed ? by == *installed : loads_on(by, driver_major);
  };
  Binary binary;
  if (use_cached(source, suits, [&](const cache::Entry& entry) { binary.entry = entry; })) {
    return binary;
  }
  return compile_and_store(source, driver_major);
}

bool Binaries::has(const Source& source, int driver_major) {
  return use_cached(
      source, [&](cache::CompilerVersion by) { return loads_on(by, driver_major); },
      [](const cache::Entry& /*entry*/) {});
}

bool Binaries::use_cached(const Source& source,
                          const std::function<bool(cache::CompilerVersion)>& suits,
                          const std::function<void(const cache::Entry&)>& use) {
  const auto has_it = [&](const cache::Store& store) {
    return use_stored(store, source, suits, use);
  };
  return (settings_.store && has_it(*settings_.store)) ||
         std::ranges::any_of(settings_.layers, has_it);
}

bool Binaries::use_stored(const cache::Store& store, const Source& source,
                          const std::function<bool(cache::CompilerVersion)>& suits,
                          const std::function<void(const cache::Entry&)>& use) {
  const cache::Key key = source.key();
  std::vector<cache::CompilerVersion> compilers;
  try {
    compilers = store.compilers(key);
  } catch (const std::runtime_error& error) {
    note_cache_error(error);
  }
  for (const cache::CompilerVersion compiler : compilers) {
    if (!suits(compiler)) continue;
    try {
      use(store.read(key, compiler));
    } catch (const std::runtime_error& error) {
      // A GPU in trouble is no fault of the entry's.
      const auto* refusal = dynamic_cast<const Error*>(&error);
      if (refusal != nullptr && refusal->status() != LATHE_ERROR_COMPILE) throw;
      note_cache_error(error);
      continue;
    }
    ++counters_.disk_hits;
    log(LATHE_LOG_DEBUG, concat("read ", source.name, " from ", key.hex()));
    return true;
  }
  return false;
}

Binary Binaries::compile_and_store(const Source& source, int driver_major) {
  const auto start = std::chrono::steady_clock::now();
  Binary binary{.entry = {}, .compiled = true, .store_error = "there is no cache folder"};
  try {
    binary.entry = compile(nvrtc(driver_major, *source.architecture), source);
  } catch (const Error& error) {
    if (error.status() == LATHE_ERROR_COMPILE) log(LATHE_LOG_ERROR, error.what());
    throw;
  }
  ++counters_.compiles;
  const auto elapsed = std::chrono::steady_clock::now() - start;
  log(LATHE_LOG_INFO, concat("compiled ", source.name, " for ", source.architecture->name, " in ",
                             elapsed / std::chrono::milliseconds(1), " ms"));
  if (!settings_.store) return binary;
  try {
    settings_.store->write(binary.entry);
    binary.store_error.clear();
  } catch (const std::runtime_error& error) {
    note_cache_error(error);
    binary.store_error = error.what();
  }
  return binary;
}

void Binaries::note_cache_error(const std::exception& error) {
  ++counters_.cache_errors;
  log(LATHE_LOG_WARNING, concat("cache: ", error.what()));
}

void Binaries::log(lathe_log_level level, const std::string& message) {
  if (level > settings_.log_level) return;
  const std::scoped_lock lock(log_mutex_);
  if (settings_.log != nullptr) {
    settings_.log(settings_.log_user, level, message.c_str());
  } else {
    std::fprintf(stderr, "lathe: %s: %s\n", name_of(level), message.c_str());
  }
}

}  // namespace lathe::jit
