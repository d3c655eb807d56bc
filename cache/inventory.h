// What a store holds, and removing some of it. Only files with the names that a store gives them
// count, and no link is followed, so that nothing else in the folder is ever touched.
#pragma once

#include <cstdint>
#include <ctime>
#include <vector>

#include "cache/store.h"

namespace lathe::cache {

struct StoredFile {
  std::filesystem::path path;
  std::uint64_t bytes;
  std::time_t last_used;  // read or written; most file systems note a read once a day
  bool is_temporary;      // being written, or left by a writer that was killed
};

// The least recently used first. A folder that does not exist is empty. Failures throw.
std::vector<StoredFile> list_files(const Store& store);

// Nothing if the file is damaged, or lies in another entry's place. It does not count as a use.
std::optional<Entry> inspect(const Store& store, const StoredFile& file);

// One that is already gone is no failure.
void remove_file(const StoredFile& file);

// Removes the least recently used entries until the rest fit, and abandoned temporary files.
// Returns what it removed.
std::vector<StoredFile> trim(const Store& store, std::uint64_t max_bytes);

}  // namespace lathe::cache
