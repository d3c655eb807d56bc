// What a type of DLPack arrays offers, which is looked up once.
#pragma once

#include <cstdint>

#include "lathe/dlpack.h"
#include "python/binding/module.h"

namespace lathe::python {

// These two are DLPack's, from 1.0 and 1.3 on. Distributions still ship headers from before them.
struct VersionedTensor {
  static constexpr std::uint64_t kReadOnly = 1;
  static constexpr std::uint64_t kCopied = 2;

  std::uint32_t major;
  std::uint32_t minor;
  void* owner;
  void (*release)(VersionedTensor* self);
  std::uint64_t flags;
  DLTensor tensor;
};

// C functions that spare a Python call for each array.
struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeTable* older;
  void* allocate;
  int (*export_owning)(void* array, VersionedTensor** exported);
  void* import_owning;
  int (*view)(void* array, DLTensor* tensor);
  int (*current_stream)(DLDeviceType type, std::int32_t ordinal, void** stream);
};

struct ArrayType {
  const ExchangeTable* table;  // may be null
  Reference is_negated;        // PyTorch's method, and null for other frameworks
  bool is_immutable;           // though its arrays do not tell DLPack so
};

const ArrayType& type_of(PyObject* array);

}  // namespace lathe::python
