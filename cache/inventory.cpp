#include "cache/inventory.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <tuple>

#include "cache/files.h"

namespace lathe::cache {
namespace {

namespace fs = std::filesystem;

// Others remove files and folders at any time.
fs::directory_iterator children(const fs::path& folder) {
  std::error_code error;
  fs::directory_iterator found(folder, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    throw std::system_error(error, "cannot list " + folder.string());
  }
  return found;
}

bool is_key(const std::string& name) {
  return name.size() == Key().hex().size() &&
         name.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_temporary(const fs::path& name) {
  const std::string random = name.stem().extension();
  return name.extension() == ".tmp" && random.size() > 1 &&
         random.find_first_not_of("0123456789", 1) == std::string::npos &&
         compiler_of(name.stem().stem());
}

}  // namespace

std::vector<StoredFile> list_files(const Store& store) {
  std::vector<StoredFile> files;
  for (const fs::directory_entry& folder : children(store.entries_folder())) {
    std::error_code gone;
    if (!is_key(folder.path().filename()) || !fs::is_directory(folder.symlink_status(gone)))
      continue;
    for (const fs::path& path : children(folder)) {
      const bool temporary = is_temporary(path.filename());
      struct stat status {};
      if (!temporary && !compiler_of(path.filename())) continue;
      if (::lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
      files.push_back({path, static_cast<std::uint64_t>(status.st_size),
                       std::max(status.st_atime, status.st_mtime), temporary});
    }
  }
  std::sort(files.begin(), files.end(), [](const StoredFile& a, const StoredFile& b) {
    return std::tie(a.last_used, a.path) < std::tie(b.last_used, b.path);
  });
  return files;
}

std::optional<Entry> inspect(const Store& store, const StoredFile& file) {
  if (file.bytes > kMaxEntryBytes) return std::nullopt;
  std::optional<Entry> entry = decode(read_file(file.path, kMaxEntryBytes, Trace::none));
  if (entry && store.path_of(entry->key, entry->compiler) != file.path) entry.reset();
  return entry;
}

void remove_file(const StoredFile& file) {
  if (::unlink(file.path.c_str()) != 0 && errno != ENOENT) {
    throw std::system_error(errno, std::generic_category(), "cannot remove " + file.path.string());
  }
  ::rmdir(file.path.parent_path().c_str());  // fails unless it is empty
}

std::vector<StoredFile> trim(const Store& store, std::uint64_t max_bytes) {
  constexpr std::time_t kLongestWrite = 3600;  // seconds
  const std::vector<StoredFile> files = list_files(store);
  std::uint64_t kept_bytes = 0;
  for (const StoredFile& file : files) kept_bytes += file.is_temporary ? 0 : file.bytes;
  std::vector<StoredFile> removed;
  for (const StoredFile& file : files) {
    const bool abandoned = file.last_used < std::time(nullptr) - kLongestWrite;
    if (file.is_temporary ? !abandoned : kept_bytes <= max_bytes) continue;
    remove_file(file);
    kept_bytes -= file.is_temporary ? 0 : file.bytes;
    removed.push_back(file);
  }
  return removed;
}

}  // namespace lathe::cache
