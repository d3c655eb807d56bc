// One cache file. Format version 1, with little-endian integers:
//
//   8 bytes   "LATHEKRN"
//   u32       format version
//   16 bytes  key
//   u32 x 2   compiler version: major, minor
//   u32 x 3   registers, spilled bytes, stack bytes
//   4 strings target, op, kernel name, binary; each a u32 length and its bytes
//   16 bytes  XXH3-128 of all the above, in xxHash's canonical order
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "cache/key.h"

namespace lathe::cache {

constexpr std::uint32_t kFormatVersion = 1;
constexpr std::size_t kMaxEntryBytes = std::size_t{64} << 20;

struct CompilerVersion {
  std::uint32_t major = 0;
  std::uint32_t minor = 0;

  std::string text() const { return std::to_string(major) + "." + std::to_string(minor); }
  bool operator==(const CompilerVersion&) const = default;
};

struct Resources {
  std::uint32_t registers = 0;
  std::uint32_t spill_bytes = 0;
  std::uint32_t stack_bytes = 0;

  bool operator==(const Resources&) const = default;
};

struct Entry {
  Key key;
  CompilerVersion compiler;
  Resources resources;
  std::string target;
  std::string op;
  std::string name;
  std::string binary;

  bool operator==(const Entry&) const = default;
};

std::string encode(const Entry& entry);

// Nothing, unless the bytes are one whole and undamaged entry.
std::optional<Entry> decode(std::string_view bytes);

}  // namespace lathe::cache
