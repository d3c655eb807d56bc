// What every exported function does at the border: check its structs, and let no exception pass.
#pragma once

#include <algorithm>
#include <cstring>

#include "jit/error.h"
#include "jit/runtime.h"
#include "lathe/lathe.h"

struct lathe_context {
  lathe::jit::Runtime runtime;
};

namespace lathe::api {

// Stores the message of the exception in flight for this thread, and gives its status.
lathe_status record_failure(const char* function) noexcept;

template <class Body>
lathe_status guarded(const char* function, const Body& body) noexcept {
  try {
    body();
    return LATHE_OK;
  } catch (...) {
    return record_failure(function);
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) reject(name, " is null");
  return *pointer;
}

// A struct as this release knows it. A caller built against a later one may pass a longer struct,
// if it leaves the new fields at zero.
template <class Struct>
const Struct& checked(const Struct* pointer, const char* name) {
  constexpr std::size_t kMaxStructBytes = 16384;
  const Struct& value = required(pointer, name);
  if (value.struct_size == sizeof(Struct)) [[likely]] {
    return value;
  }
  if (value.struct_size < sizeof(Struct) || value.struct_size > kMaxStructBytes) {
    reject(name, "->struct_size must be the struct's size, ", sizeof(Struct), ", got ",
           value.struct_size);
  }
  const auto* bytes = reinterpret_cast<const char*>(pointer);
  if (std::any_of(bytes + sizeof(Struct), bytes + value.struct_size,
                  [](char b) { return b != 0; })) {
    reject(name, " sets fields that lathe ", lathe_version(), " does not know; upgrade it");
  }
  return value;
}

// The same for a struct that has grown since it had `first_size` bytes.
template <class Struct>
Struct grown(const Struct* pointer, const char* name, std::size_t first_size) {
  const std::size_t size = required(pointer, name).struct_size;
  if (size != first_size) return checked(pointer, name);
  Struct value{};
  std::memcpy(&value, pointer, size);
  return value;
}

}  // namespace lathe::api
