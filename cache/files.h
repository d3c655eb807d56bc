// Whole-file reads and atomic writes. Failures throw std::system_error.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace lathe::cache {

// Whether a read may change the time of last access. Only a file's owner can ask that it does not.
enum class Trace { usual, none };

// Fails with EFBIG as soon as more than `max_bytes` have come.
std::string read_file(const std::filesystem::path& path, std::size_t max_bytes,
                      Trace trace = Trace::usual);

// Readers see the old file or the whole new one, which keeps its mode. The temporary name is the
// path + ".RANDOM.tmp".
void write_file_atomically(const std::filesystem::path& path, std::string_view bytes);

// As `mkdir -p`, and safe against others doing the same. `mode` is for the last folder alone.
void make_directories(const std::filesystem::path& path, std::filesystem::perms mode);

}  // namespace lathe::cache
