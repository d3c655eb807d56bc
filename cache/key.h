// Cache keys: XXH3-128 over a list of byte strings.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace lathe::cache {

struct Key {
  std::array<std::uint8_t, 16> bytes{};

  std::string hex() const;
  bool operator==(const Key&) const = default;
};

Key hash(std::string_view bytes);

// Each part's length counts too, so that bytes cannot move from one part to the next unseen.
Key hash_parts(std::span<const std::string_view> parts);

}  // namespace lathe::cache
