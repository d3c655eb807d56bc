// Opening libraries at run time. They are never closed.
#pragma once

#include <dlfcn.h>

#include <string>

#include "base/error.h"

namespace lathe::jit {

// Null on failure, with the loader's reason appended to `reasons`.
inline void* open_library(const std::string& path, std::string& reasons) {
  void* library = ::dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr) append_item(reasons, ::dlerror(), "; ");
  return library;
}

// The file that holds this function.
template <class Function>
std::string file_of(Function* function) {
  Dl_info info{};
  const bool known = ::dladdr(reinterpret_cast<void*>(function), &info) != 0;
  return known && info.dli_fname != nullptr ? info.dli_fname : "";
}

}  // namespace lathe::jit
