// The disk cache: DIRECTORY/v1/KEY/nvrtc-MAJOR.MINOR.kernel.
//
// The compiler's version is beside the key and not in it, so that a host without the compiler can
// look up. There are no locks and no index: two writers of one entry write the same bytes.
#pragma once

#include <filesystem>
#include <vector>

#include "cache/entry.h"

namespace lathe::cache {

// Nothing, unless this is the name of an entry's file.
std::optional<CompilerVersion> compiler_of(const std::string& name);

// Failures throw std::runtime_error.
class Store {
 public:
  // A private directory is created for its owner alone; any other as the umask says.
  Store(std::filesystem::path directory, bool is_private);

  const std::filesystem::path& directory() const { return directory_; }
  bool is_private() const { return is_private_; }
  std::filesystem::path entries_folder() const;
  std::filesystem::path path_of(const Key& key, CompilerVersion compiler) const;

  // The compilers that left an entry for this key, newest first.
  std::vector<CompilerVersion> compilers(const Key& key) const;

  Entry read(const Key& key, CompilerVersion compiler) const;
  void write(const Entry& entry) const;

 private:
  std::filesystem::path folder_of(const Key& key) const;

  std::filesystem::path directory_;
  bool is_private_;
};

}  // namespace lathe::cache
