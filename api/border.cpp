#include "api/border.h"

#include <algorithm>
#include <new>

namespace lathe::api {
namespace {

thread_local std::string last_error;

lathe_status record(lathe_status status, const char* function, const char* message) noexcept {
  try {
    last_error.assign(function).append(": ").append(message);
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // short enough to need no allocation
  }
  return status;
}

}  // namespace

lathe_status record_failure(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), function, error.what());
  } catch (const std::bad_alloc&) {
    return record(LATHE_ERROR_OUT_OF_MEMORY, function, "the host is out of memory");
  } catch (const std::exception& error) {
    return record(LATHE_ERROR_INTERNAL, function, error.what());
  } catch (...) {
    return record(LATHE_ERROR_INTERNAL, function, "a callback threw an exception");
  }
}

void copy_struct(const void* given, const char* name, void* whole, std::size_t bytes) {
  const std::size_t size = struct_size_of(given, name);
  // No struct of any release has another size, and such a one could cut a pointer in two.
  if (size == 0 || size % alignof(std::size_t) != 0 || size > kMaxStructBytes)
    reject(name, "->struct_size must be the struct's size, ", bytes, ", got ", size);
  const auto* from = static_cast<const char*>(given);
  const std::size_t known = std::min(size, bytes);
  if (std::any_of(from + known, from + size, [](char byte) { return byte != 0; }))
    reject(name, " sets fields that lathe ", lathe_version(), " does not know; upgrade it");
  std::memcpy(whole, from, known);
  std::memset(static_cast<char*>(whole) + known, 0, bytes - known);
}

}  // namespace lathe::api

const char* lathe_last_error() { return lathe::api::last_error.c_str(); }
