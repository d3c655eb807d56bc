#include "cache/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

namespace lathe::cache {
namespace {

[[noreturn]] void throw_errno(int code, const char* action, const std::filesystem::path& path) {
  throw std::system_error(code, std::generic_category(),
                          std::string("cannot ") + action + " " + path.string());
}

class Descriptor {
 public:
  Descriptor(const std::filesystem::path& path, int flags, mode_t mode = 0)
      : number_(::open(path.c_str(), flags | O_CLOEXEC, mode)) {
    if (number_ < 0) throw_errno(errno, "open", path);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int number() const { return number_; }
  bool close() { return ::close(std::exchange(number_, -1)) == 0; }

 private:
  int number_;
};

// Only root may give a file away. The old group's rights must not pass to another group.
void inherit_access(const Descriptor& file, const struct stat& old) {
  const bool has_group = ::fchown(file.number(), old.st_uid, old.st_gid) == 0 ||
                         ::fchown(file.number(), -1, old.st_gid) == 0;
  const mode_t others = old.st_mode & S_IRWXO;
  const mode_t group = has_group ? old.st_mode & S_IRWXG : others << 3;
  ::fchmod(file.number(), (old.st_mode & S_IRWXU) | group | others);
}

}  // namespace

std::string read_file(const std::filesystem::path& path, std::size_t max_bytes, Trace trace) {
  const Descriptor file(path, O_RDONLY);
  if (trace == Trace::none) ::fcntl(file.number(), F_SETFL, O_NOATIME);
  std::string bytes;
  std::array<char, 16384> buffer{};
  while (const ssize_t count = ::read(file.number(), buffer.data(), buffer.size())) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_errno(errno, "read", path);
    bytes.append(buffer.data(), static_cast<std::size_t>(count));
    if (bytes.size() > max_bytes) throw_errno(EFBIG, "read", path);
  }
  return bytes;
}

void write_file_atomically(const std::filesystem::path& path, std::string_view bytes) {
  // Not the process id: containers that share a disk repeat those.
  std::random_device random;
  std::filesystem::path temporary = path;
  temporary += "." + std::to_string(random()) + std::to_string(random()) + ".tmp";
  struct stat old {};
  const bool replaces = ::stat(path.c_str(), &old) == 0;
  Descriptor file(temporary, O_WRONLY | O_CREAT | O_EXCL, replaces ? 0600 : 0644);
  try {
    while (!bytes.empty()) {
      const ssize_t count = ::write(file.number(), bytes.data(), bytes.size());
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) throw_errno(errno, "write", temporary);
      bytes.remove_prefix(static_cast<std::size_t>(count));
    }
    if (replaces) {
      inherit_access(file, old);
      // Or a power cut could leave an empty file in place of the old one.
      if (::fsync(file.number()) != 0) throw_errno(errno, "write", temporary);
    }
    // A network disk reports a failed write only here.
    if (!file.close()) throw_errno(errno, "write", temporary);
    if (::rename(temporary.c_str(), path.c_str()) != 0) throw_errno(errno, "create", path);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
}

void make_directories(const std::filesystem::path& path, std::filesystem::perms mode) {
  const auto made = [&] {
    return ::mkdir(path.c_str(), static_cast<mode_t>(mode)) == 0 || errno == EEXIST;
  };
  if (made()) return;
  if (errno == ENOENT && path.has_relative_path() && path.has_parent_path()) {
    make_directories(path.parent_path(), std::filesystem::perms::all);
    if (made()) return;
  }
  throw_errno(errno, "create", path);
}

}  // namespace lathe::cache
