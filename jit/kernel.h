// A kernel as a plain value: a template and its Config.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

#include "jit/source.h"

namespace lathe::jit {

struct Kernel;

// What a Config makes of a template.
struct Specialisation {
  std::string op;
  std::string name;
  std::string initializer;  // of the Config, as C++
  // The compiler must leave registers for this many blocks on an SM. Told nothing, ptxas guesses,
  // and saves registers by delaying loads or by spilling.
  int resident_blocks = 1;
};

struct KernelTemplate {
  const char* header;
  const char* function;  // takes the Config as its template argument, and the Params
  const char* config_type;
  const char* params_type;
  std::size_t params_bytes;
  Specialisation (*specialise)(const Kernel&);
  bool spread = false;  // see spread.h
};

struct Kernel {
  const KernelTemplate* source = nullptr;
  std::array<std::uint64_t, 12> config_bytes{};
  // These three follow from the Config.
  std::uint32_t threads = 0;
  std::uint32_t cluster = 1;
  std::uint32_t shared_bytes = 0;

  Kernel() = default;

  template <class Config>
  Kernel(const KernelTemplate& kernel_template, const Config& config, int block_threads,
         int cluster_blocks, int shared)
      : source(&kernel_template),
        threads(block_threads),
        cluster(cluster_blocks),
        shared_bytes(shared) {
    static_assert(std::has_unique_object_representations_v<Config>, "padding would be compared");
    static_assert(sizeof(Config) <= sizeof(config_bytes));
    std::memcpy(config_bytes.data(), &config, sizeof(Config));
  }

  template <class Config>
  Config config() const {
    Config value;
    std::memcpy(&value, config_bytes.data(), sizeof(Config));
    return value;
  }

  bool operator==(const Kernel& other) const {
    return source == other.source && config_bytes == other.config_bytes;
  }
};

struct Launch {
  Kernel kernel;
  std::uint32_t blocks = 0;
  // Its clusters share the work, however many they are, and get no more than can run at once.
  bool persistent = false;
};

Source render(const Kernel& kernel, const Architecture& architecture);

// Builds a designated initializer. It takes numbers and other initializers, and never user text.
class Initializer {
 public:
  Initializer& add(const char* field, int value);
  Initializer& add(const char* field, const Initializer& nested);

  template <class Enum, class = std::enable_if_t<std::is_enum_v<Enum>>>
  Initializer& add(const char* field, const char* type, Enum value) {
    return add_text(field, std::string(type) + "(" + std::to_string(static_cast<int>(value)) + ")");
  }

  std::string text() const { return "{" + fields_ + "}"; }

 private:
  Initializer& add_text(const char* field, const std::string& value);

  std::string fields_;
};

}  // namespace lathe::jit
