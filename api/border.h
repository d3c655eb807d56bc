// What every exported function does at the border: check its structs, and let no exception pass.
#pragma once

#include <algorithm>
#include <cstddef>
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

// A caller built against a later release may pass a longer struct, if it leaves the new fields at
// zero.
template <class Struct>
const Struct& checked_whole(const Struct* pointer, const char* name) {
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

// The size that each struct had before it grew.
template <class Struct>
constexpr std::size_t kFirstSize = sizeof(Struct);
template <>
inline constexpr auto kFirstSize<lathe_context_options> = offsetof(lathe_context_options,
                                                                   cache_layers);
template <>
inline constexpr auto kFirstSize<lathe_warmup_args> = offsetof(lathe_warmup_args, check);
template <>
inline constexpr auto kFirstSize<lathe_tune_args> = offsetof(lathe_tune_args, output);
template <>
inline constexpr auto kFirstSize<lathe_beam_reset_args> = offsetof(lathe_beam_reset_args,
                                                                   indirection);

// A struct as this release knows it. One from an earlier release is extended with zeros.
template <class Struct>
decltype(auto) checked(const Struct* pointer, const char* name) {
  if constexpr (kFirstSize<Struct> == sizeof(Struct)) {
    return checked_whole(pointer, name);
  } else {
    const bool is_first = required(pointer, name).struct_size == kFirstSize<Struct>;
    Struct value = is_first ? Struct{} : checked_whole(pointer, name);
    if (is_first) std::memcpy(&value, pointer, kFirstSize<Struct>);
    return value;
  }
}

}  // namespace lathe::api
