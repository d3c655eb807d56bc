// Tables with a row for each member of a struct, so that general code can read and write them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/types.h"

namespace lathe {

struct Member {
  enum class Type { integer, real, dtype, enumeration, pointer, structure };

  const char* name;
  std::size_t offset;
  std::size_t bytes;
  Type type;

  template <class T>
  static constexpr Member of(const char* name, std::size_t offset) {
    return {name, offset, sizeof(T),
            std::is_same_v<T, DType>      ? Type::dtype
            : std::is_enum_v<T>           ? Type::enumeration
            : std::is_integral_v<T>       ? Type::integer
            : std::is_floating_point_v<T> ? Type::real
            : std::is_pointer_v<T>        ? Type::pointer
                                          : Type::structure};
  }

  template <class T>
  const T& in(const void* owner) const {
    return *reinterpret_cast<const T*>(static_cast<const char*>(owner) + offset);
  }

  // These two are for integers and enumerations, of 4 or 8 bytes.
  std::int64_t get(const void* owner) const {
    return bytes == sizeof(std::int32_t) ? copy<std::int32_t>(owner) : copy<std::int64_t>(owner);
  }
  void set(void* owner, std::int64_t value) const {
    const auto narrow = static_cast<std::int32_t>(value);
    char* place = static_cast<char*>(owner) + offset;
    if (bytes == sizeof(narrow)) {
      std::memcpy(place, &narrow, sizeof(narrow));
    } else {
      std::memcpy(place, &value, sizeof(value));
    }
  }

 private:
  template <class T>
  T copy(const void* owner) const {
    T value;
    std::memcpy(&value, static_cast<const char*>(owner) + offset, sizeof(T));
    return value;
  }
};

// Ops that share their tables and code, such as the two norms, are variants 0, 1 and so on. A row
// may belong to some of them only.
class Variants {
 public:
  constexpr Variants() = default;
  template <class... Variant>
  constexpr explicit Variants(Variant... listed)
      : bits_(((1U << static_cast<int>(listed)) | ...)) {}

  constexpr bool hold(int variant) const { return (bits_ >> variant & 1) != 0; }

 private:
  unsigned bits_ = ~0U;
};

// Does not compile unless the rows name every member of Owner from byte `first` on, in order. A
// member may have several rows, for different variants.
template <class Owner, class Row, std::size_t kCount>
consteval std::array<Row, kCount> covering(std::size_t first, const std::array<Row, kCount>& rows) {
  std::size_t start = first;
  std::size_t end = first;
  for (const Row& row : rows) {
    if (row.member.offset != start && row.member.offset != end)
      throw "a member is missing from the table, or out of order";
    if (!row.suits_its_member()) throw "a row does not suit its member's type";
    start = row.member.offset;
    end = start + row.member.bytes;
  }
  if (round_up(end, alignof(Owner)) != sizeof(Owner)) throw "the table lacks the last member";
  return rows;
}

}  // namespace lathe

// A table of Owner's members from byte `first` on. Its rows name them with LATHE_MEMBER.
#define LATHE_TABLE(Owner, first, ...)                              \
  []() consteval {                                                  \
    using Self = Owner;                                             \
    return ::lathe::covering<Self>(first, std::array{__VA_ARGS__}); \
  }                                                                 \
  ()
#define LATHE_MEMBER(name) ::lathe::Member::of<decltype(Self::name)>(#name, offsetof(Self, name))
