#include <map>
#include <system_error>

#include "base/error.h"
#include "cache/inventory.h"
#include "tools/tools.h"

namespace lathe::tools {
namespace {

using Files = std::vector<cache::StoredFile>;

// Null for a file that another process has just removed.
Json describe(const cache::Store& store, const cache::StoredFile& file) {
  Json described{{"path", file.path.string()},
                 {"bytes", file.bytes},
                 {"last_used", file.last_used},
                 {"status", "damaged"}};
  try {
    if (const std::optional<cache::Entry> entry = cache::inspect(store, file)) {
      described.update({{"status", "ok"},
                        {"op", entry->op},
                        {"name", entry->name},
                        {"key", entry->key.hex()},
                        {"target", entry->target},
                        {"compiler", entry->compiler.text()}});
    }
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::no_such_file_or_directory) return nullptr;
    described.update({{"status", "unreadable"}, {"error", error.what()}});
  }
  return described;
}

Files remove_as_asked(const cache::Store& store, lathe_cache_action action,
                      std::uint64_t max_bytes) {
  Files removed;
  if (action != LATHE_CACHE_PRUNE && action != LATHE_CACHE_CLEAR) return removed;
  for (const cache::StoredFile& file : cache::list_files(store)) {
    if (action == LATHE_CACHE_PRUNE &&
        (file.is_temporary || describe(store, file)["status"] != "damaged"))
      continue;
    cache::remove_file(file);
    removed.push_back(file);
  }
  for (const cache::StoredFile& file : cache::trim(store, max_bytes)) removed.push_back(file);
  return removed;
}

Json survey(const cache::Store& store, lathe_cache_action action) {
  Json entries = Json::array();
  std::map<std::string, int> by_op;
  std::map<std::string, int> by_target;
  std::uint64_t bytes = 0;
  int kernels = 0;
  int damaged = 0;
  for (const cache::StoredFile& file : cache::list_files(store)) {
    const Json entry = file.is_temporary ? Json() : describe(store, file);
    if (entry.is_null()) continue;
    const bool is_whole = entry["status"] == "ok";
    bytes += file.bytes;
    ++(is_whole ? kernels : damaged);
    if (is_whole) ++by_op[entry["op"]];
    if (is_whole) ++by_target[entry["target"]];
    if (action == LATHE_CACHE_LIST || !is_whole) entries.push_back(entry);
  }
  return {{"cache_dir", store.directory().string()},
          {"exists", std::filesystem::is_directory(store.directory())},
          {"kernels", kernels},
          {"damaged", damaged},
          {"bytes", bytes},
          {"ops", by_op},
          {"targets", by_target},
          {"entries", entries}};
}

}  // namespace

Json manage_cache(const jit::Settings& settings, const lathe_cache_args& args) {
  if (args.action < LATHE_CACHE_STATS || args.action > LATHE_CACHE_CLEAR) {
    reject("action must be a lathe_cache_action, got ", args.action);
  }
  if (!settings.store) reject("there is no cache folder: set LATHE_CACHE_DIR or HOME");
  const auto action = static_cast<lathe_cache_action>(args.action);
  try {
    const Files removed = remove_as_asked(*settings.store, action, settings.max_cache_bytes);
    std::uint64_t removed_bytes = 0;
    for (const cache::StoredFile& file : removed) removed_bytes += file.bytes;
    Json report = survey(*settings.store, action);
    report["max_bytes"] =
        settings.max_cache_bytes == jit::kNoLimit ? Json() : Json(settings.max_cache_bytes);
    report["removed"] = removed.size();
    report["removed_bytes"] = removed_bytes;
    return report;
  } catch (const std::system_error& error) {
    fail(LATHE_ERROR_FILE, error.what());
  }
}

}  // namespace lathe::tools
