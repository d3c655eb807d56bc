#include "cache/entry.h"

#include <bit>
#include <cstring>

namespace lathe::cache {
namespace {

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(Key) == 16 && sizeof(CompilerVersion) == 8 && sizeof(Resources) == 12);

constexpr std::string_view kMagic = "LATHEKRN";

template <class T>
void put(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

template <class T>
bool take(std::string_view& bytes, T& value) {
  if (bytes.size() < sizeof(T)) return false;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return true;
}

bool take_string(std::string_view& bytes, std::string& text) {
  std::uint32_t size = 0;
  if (!take(bytes, size) || bytes.size() < size) return false;
  text = bytes.substr(0, size);
  bytes.remove_prefix(size);
  return true;
}

}  // namespace

std::string encode(const Entry& entry) {
  std::string bytes(kMagic);
  put(bytes, kFormatVersion);
  put(bytes, entry.key);
  put(bytes, entry.compiler);
  put(bytes, entry.resources);
  for (const std::string* text : {&entry.target, &entry.op, &entry.name, &entry.binary}) {
    put(bytes, static_cast<std::uint32_t>(text->size()));
    bytes += *text;
  }
  put(bytes, hash(bytes));
  return bytes;
}

std::optional<Entry> decode(std::string_view bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < kMagic.size() + sizeof(Key)) return std::nullopt;
  std::string_view body = bytes.substr(0, bytes.size() - sizeof(Key));
  std::string_view trailer = bytes.substr(body.size());
  Key checksum;
  if (!take(trailer, checksum) || checksum != hash(body)) return std::nullopt;

  body.remove_prefix(kMagic.size());
  std::uint32_t version = 0;
  Entry entry;
  const bool whole = take(body, version) && version == kFormatVersion && take(body, entry.key) &&
                     take(body, entry.compiler) && take(body, entry.resources) &&
                     take_string(body, entry.target) && take_string(body, entry.op) &&
                     take_string(body, entry.name) && take_string(body, entry.binary) &&
                     body.empty();
  if (!whole) return std::nullopt;
  return entry;
}

}  // namespace lathe::cache
