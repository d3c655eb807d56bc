// Holds a small struct whose type only its op or template knows. It needs no heap.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace lathe {

class Box {
 public:
  Box() = default;

  template <class T>
  static Box of(const T& value) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof(words_));
    Box box;
    std::memcpy(box.data(), &value, sizeof(T));
    return box;
  }

  template <class T>
  T as() const {
    T value;
    std::memcpy(static_cast<void*>(&value), data(), sizeof(T));
    return value;
  }

  void* data() { return words_.data(); }
  const void* data() const { return words_.data(); }
  const auto& words() const { return words_; }

  auto operator<=>(const Box&) const = default;

 private:
  std::array<std::uint64_t, 16> words_{};
};

}  // namespace lathe
