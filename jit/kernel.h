// A kernel as a plain value: a template and its Config.
#pragma once

#include <cstdint>
#include <span>
#include <type_traits>

#include "base/box.h"
#include "base/field.h"
#include "jit/source.h"

namespace lathe::jit {

struct KernelTemplate {
  const char* op = nullptr;  // null where the Config's variant tells it
  const char* stage = "";    // tells an op's templates apart in kernels' names
  const char* header;
  const char* function;  // takes the Config as its template argument, and the Params
  const char* config_type;
  std::span<const Field> fields;  // of the Config
  const char* params_type;
  std::size_t params_bytes;
  bool spread = false;  // see spread.h
};

// What a block needs. It follows from the Config.
struct Footprint {
  int threads = 0;
  int cluster = 1;
  int shared_bytes = 0;
  // The compiler must leave registers for this many blocks on an SM. Told nothing, ptxas guesses,
  // and saves registers by delaying loads or by spilling.
  int resident_blocks = 1;
};

struct Kernel : Footprint {
  const KernelTemplate* source = nullptr;
  Box config;

  Kernel() = default;

  template <class Config>
  Kernel(const KernelTemplate& kernel_template, const Config& constants, Footprint footprint)
      : Footprint(footprint), source(&kernel_template), config(Box::of(constants)) {
    static_assert(std::has_unique_object_representations_v<Config>, "padding would be compared");
  }

  bool operator==(const Kernel& other) const {
    return source == other.source && config == other.config;
  }
};

struct Launch {
  Kernel kernel;
  std::uint32_t blocks = 0;
  // Its clusters share the work, however many they are, and get no more than can run at once.
  bool persistent = false;
  std::size_t params_offset = 0;  // where the kernel's Params lie within the op's
};

// The source holds only numbers and names from the field list, and never a user's text.
Source render(const Kernel& kernel, const Architecture& architecture);

}  // namespace lathe::jit
