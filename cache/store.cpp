#include "cache/store.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>
#include <system_error>
#include <tuple>
#include <utility>

#include "cache/files.h"

namespace lathe::cache {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "nvrtc-";

std::string file_name(CompilerVersion compiler) {
  return std::string(kPrefix) + compiler.text() + ".kernel";
}

}  // namespace

std::optional<CompilerVersion> compiler_of(const std::string& name) {
  if (!name.starts_with(kPrefix)) return std::nullopt;
  const char* end = name.data() + name.size();
  CompilerVersion compiler;
  const char* dot = std::from_chars(name.data() + kPrefix.size(), end, compiler.major).ptr;
  if (dot != end) std::from_chars(dot + 1, end, compiler.minor);
  if (name != file_name(compiler)) return std::nullopt;
  return compiler;
}

Store::Store(fs::path directory, bool is_private)
    : directory_(std::move(directory)), is_private_(is_private) {}

fs::path Store::entries_folder() const {
  return directory_ / ("v" + std::to_string(kFormatVersion));
}

fs::path Store::folder_of(const Key& key) const { return entries_folder() / key.hex(); }

fs::path Store::path_of(const Key& key, CompilerVersion compiler) const {
  return folder_of(key) / file_name(compiler);
}

std::vector<CompilerVersion> Store::compilers(const Key& key) const {
  std::error_code error;
  const fs::directory_iterator files(folder_of(key), error);
  if (error && error != std::errc::no_such_file_or_directory) {
    throw std::system_error(error, "cannot list " + folder_of(key).string());
  }
  std::vector<CompilerVersion> found;
  for (const fs::directory_entry& file : files) {
    const std::optional<CompilerVersion> compiler = compiler_of(file.path().filename().string());
    if (compiler && file.is_regular_file()) found.push_back(*compiler);
  }
  std::sort(found.begin(), found.end(), [](CompilerVersion a, CompilerVersion b) {
    return std::tie(a.major, a.minor) > std::tie(b.major, b.minor);
  });
  return found;
}

Entry Store::read(const Key& key, CompilerVersion compiler) const {
  const fs::path path = path_of(key, compiler);
  std::optional<Entry> entry = decode(read_file(path, kMaxEntryBytes));
  if (!entry) throw std::runtime_error(path.string() + " is damaged");
  if (entry->key != key || entry->compiler != compiler) {
    throw std::runtime_error(path.string() + " holds another kernel");
  }
  return *std::move(entry);
}

void Store::write(const Entry& entry) const {
  make_directories(directory_, is_private_ ? fs::perms::owner_all : fs::perms::all);
  const std::string bytes = encode(entry);
  // Another process may remove the key's folder while it is still empty.
  for (int tries_left = 2;; --tries_left) {
    try {
      make_directories(folder_of(entry.key), fs::perms::all);
      return write_file_atomically(path_of(entry.key, entry.compiler), bytes);
    } catch (const std::system_error& error) {
      if (tries_left == 0 || error.code() != std::errc::no_such_file_or_directory) throw;
    }
  }
}

}  // namespace lathe::cache
