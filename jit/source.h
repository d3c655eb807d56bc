// A translation unit, with everything that decides its cubin.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cache/key.h"
#include "jit/target.h"

namespace lathe::jit {

struct Header {
  const char* name;
  const char* text;
};

// The files of kernel_sources/, embedded at build time.
std::span<const Header> embedded_headers();

struct Source {
  std::string op;
  std::string name;  // of the entry function
  std::string text;
  std::vector<Header> headers;       // those that the text includes, directly or not
  std::vector<std::string> options;  // the first names the architecture
  const Architecture* architecture;

  cache::Key key() const;
};

// Takes from `available` only the headers that are used, so that an edit to one op's template
// leaves the other ops' cache entries valid.
Source make_source(std::string op, std::string name, std::string text,
                   const Architecture& architecture,
                   std::span<const Header> available = embedded_headers());

}  // namespace lathe::jit
