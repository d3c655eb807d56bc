// What every exported function does at the border: check its structs, and let no exception pass.
#pragma once

#include <cstddef>
#include <cstring>

#include "base/error.h"
#include "lathe/lathe.h"
#include "ops/core/serving.h"

struct lathe_context : lathe::ops::Context {};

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

constexpr std::size_t kMaxStructBytes = 16384;

// Reads the size with which every struct of the API begins.
inline std::size_t struct_size_of(const void* given, const char* name) {
  return required(static_cast<const std::size_t*>(given), name);
}

// Copies a caller's struct into one of this release, with `bytes`. One from an earlier release is
// extended with zeros. One from a later release must leave its new fields at zero.
void copy_struct(const void* given, const char* name, void* whole, std::size_t bytes);

template <class Struct>
Struct checked(const Struct* given, const char* name) {
  Struct whole;
  copy_struct(given, name, &whole, sizeof(whole));
  return whole;
}

// Writes as much of `value` as the caller's struct has room for.
template <class Struct>
void fill_in(Struct* given, const char* name, Struct value) {
  value.struct_size = checked(given, name).struct_size;
  std::memcpy(given, &value, smaller(value.struct_size, sizeof(value)));
}

}  // namespace lathe::api
