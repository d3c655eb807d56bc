// A user's template: checked, owned, and ready to become a translation unit.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "jit/source.h"
#include "lathe/kernel.h"

namespace lathe::jit {

inline constexpr std::size_t kMaxTextBytes = std::size_t{16} << 20;
inline constexpr std::size_t kMaxHeaders = 1024;
inline constexpr std::size_t kMaxConstants = 256;

// Neither the order of headers and constants, nor a BOM or CRLF, changes its kernel's key.
class UserTemplate {
 public:
  explicit UserTemplate(const lathe_template& given);

  // The same texts, which are shared, with other constants.
  UserTemplate with(std::span<const lathe_constant> constants) const;

  // Good while this lives.
  Source source(const Architecture& architecture) const;

  // As an entry of a manifest, on one line.
  std::string entry() const;

 private:
  struct Texts {
    std::string entry;
    std::string source;
    std::map<std::string, std::string> headers;
    std::set<std::string> absolute_paths;  // that an #include might name
  };

  void set(std::span<const lathe_constant> constants);

  std::shared_ptr<const Texts> texts_;
  std::map<std::string, lathe_constant> constants_;
};

}  // namespace lathe::jit
