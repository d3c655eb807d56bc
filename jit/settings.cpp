#include "jit/settings.h"

#include <array>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/text.h"

namespace lathe::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::array kLevelNames{"default", "off", "error", "warning", "info", "debug"};

// Cubins are code, so with no folder of the user's own there is no cache, rather than one in /tmp.
std::optional<cache::Store> choose_store(const char* option) {
  const std::string named = option != nullptr ? option : environment("LATHE_CACHE_DIR");
  // Absolute, so that a later chdir does not move the cache.
  if (!named.empty()) return cache::Store(fs::absolute(named), false);
  if (option != nullptr) return std::nullopt;
  const fs::path xdg = environment("XDG_CACHE_HOME");
  if (xdg.is_absolute()) return cache::Store(xdg / "lathe", true);
  const fs::path home = environment("HOME");
  if (home.is_absolute()) return cache::Store(home / ".cache" / "lathe", true);
  return std::nullopt;
}

// A named folder may be a baked one, which must not lose entries unasked.
std::uint64_t choose_limit(const char* option, bool is_default_folder) {
  constexpr std::uint64_t kDefaultLimit = 1 << 30;
  const std::string text = folded(option != nullptr ? option : environment("LATHE_CACHE_MAX_SIZE"));
  if (text.empty()) return is_default_folder ? kDefaultLimit : kNoLimit;
  if (text == "none") return kNoLimit;
  double size = -1;
  const std::string unit =
      folded(std::from_chars(text.data(), text.data() + text.size(), size).ptr);
  int bits = 0;
  for (const std::string prefix : {"", "k", "m", "g", "t"}) {
    const double bytes = std::ldexp(size, bits);
    const bool matches = unit == prefix || unit == prefix + "b" || unit == prefix + "ib";
    if (matches && bytes >= 0 && bytes < 0x1p63) return static_cast<std::uint64_t>(bytes);
    bits += 10;
  }
  reject(option != nullptr ? "the cache's size limit" : "LATHE_CACHE_MAX_SIZE",
         " must be a size such as 500M or 2G, or none, got '", text, "'");
}

fs::path choose_file(const char* option, const char* variable) {
  const std::string named = option != nullptr ? option : environment(variable);
  return named.empty() ? fs::path() : fs::absolute(named);
}

std::vector<cache::Store> choose_layers(const char* option) {
  std::istringstream list(option != nullptr ? option : environment("LATHE_CACHE_LAYERS"));
  std::vector<cache::Store> layers;
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) layers.emplace_back(fs::absolute(folder), false);
  }
  return layers;
}

bool choose_jit(int option) {
  if (option < LATHE_JIT_DEFAULT || option > LATHE_JIT_OFF) {
    reject("jit must be a lathe_jit, got ", option);
  }
  if (option != LATHE_JIT_DEFAULT) return option == LATHE_JIT_ON;
  const std::string value = folded(environment("LATHE_JIT"));
  if (value.empty() || value == "on") return true;
  if (value == "off") return false;
  reject("LATHE_JIT must be on or off, got '", value, "'");
}

lathe_log_level choose_level(int option) {
  if (option < LATHE_LOG_DEFAULT || option > LATHE_LOG_DEBUG) {
    reject("log_level must be a lathe_log_level, got ", option);
  }
  if (option != LATHE_LOG_DEFAULT) return static_cast<lathe_log_level>(option);
  const std::string value = folded(environment("LATHE_LOG"));
  if (value.empty()) return LATHE_LOG_WARNING;
  for (int level = LATHE_LOG_OFF; level <= LATHE_LOG_DEBUG; ++level) {
    if (value == kLevelNames[level]) return static_cast<lathe_log_level>(level);
  }
  reject("LATHE_LOG must be off, error, warning, info or debug, got '", value, "'");
}

}  // namespace

Settings resolve_settings(const lathe_context_options& options) {
  const std::optional<cache::Store> store = choose_store(options.cache_dir);
  return {store,
          choose_jit(options.jit),
          choose_level(options.log_level),
          options.log,
          options.log_user,
          choose_limit(options.cache_max_size, store && store->is_private()),
          choose_layers(options.cache_layers),
          choose_file(options.record, "LATHE_RECORD"),
          choose_file(options.tuning, "LATHE_TUNING")};
}

const char* name_of(lathe_log_level level) { return kLevelNames[level]; }

}  // namespace lathe::jit
