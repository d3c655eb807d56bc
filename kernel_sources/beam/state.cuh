// Access to small tensors and to a slot of the state. Nothing that is read from the device is
// trusted as an index.
#pragma once

#include "beam/beam.h"
#include "common/numbers.cuh"

namespace lathe::beam {

LATHE_INLINE float lowest() { return ptx::float_from_bits(0xff800000U); }

LATHE_INLINE i64 read_index(const Table& table, i64 absent, u64 i, u64 j = 0, u64 k = 0) {
  if (table.data == nullptr) return absent;
  const char* address = table.at(i, j, k);
  return table.wide != 0 ? ptx::load(reinterpret_cast<const i64*>(address))
                         : ptx::load(reinterpret_cast<const int*>(address));
}

LATHE_INLINE void write_index(const Table& table, i64 value, u64 i, u64 j = 0, u64 k = 0) {
  if (table.data == nullptr) return;
  if (table.wide != 0) {
    ptx::store(reinterpret_cast<i64*>(table.at(i, j, k)), value);
  } else {
    ptx::store(reinterpret_cast<int*>(table.at(i, j, k)), static_cast<int>(value));
  }
}

template <class T>
LATHE_INLINE T read(const Table& table, T absent, u64 i) {
  return table.data == nullptr ? absent : ptx::load(reinterpret_cast<const T*>(table.at(i)));
}

template <class T>
LATHE_INLINE void write(const Table& table, T value, u64 i, u64 j = 0, u64 k = 0) {
  if (table.data != nullptr) ptx::store(reinterpret_cast<T*>(table.at(i, j, k)), value);
}

// In global memory, or a copy of its head in shared memory.
struct Slot {
  char* data;  // null if the request's slot is out of range
  SlotLayout layout;
  u32 index;

  LATHE_INLINE static Slot of(const Slots& all, u32 request) {
    const auto index = static_cast<u64>(read_index(all.slots, request, request));
    return {index < all.count ? all.state.at(index) : nullptr, all.layout, static_cast<u32>(index)};
  }

  LATHE_INLINE Request* request() const { return reinterpret_cast<Request*>(data); }
  LATHE_INLINE Beam* beams() const { return reinterpret_cast<Beam*>(request() + 1); }
  LATHE_INLINE Hypothesis* hypotheses() const {
    return reinterpret_cast<Hypothesis*>(beams() + layout.beams);
  }
  LATHE_INLINE Link* links(u32 step) const {
    return reinterpret_cast<Link*>(data + layout.head_bytes()) + u64{step} * layout.beams;
  }
};

}  // namespace lathe::beam
