// Checks the family's tensors, and gives the kernels' views of them.
#pragma once

#include "beam/beam.h"
#include "ops/core/call.h"

namespace lathe::beam {

constexpr std::int64_t kMaxRequests = 1 << 20;
constexpr int kMaxLength = 1 << 20;

// Fails outside 1 to `most`.
int checked_size(const char* what, std::int64_t size, std::int64_t most);

// Fails past the limits.
SlotLayout checked_layout(std::int64_t beams, std::int64_t max_length);

// A tensor that is absent or empty leaves its table empty.
class Checker {
 public:
  explicit Checker(ops::Call& call) : call_(call) {}

  // The first `merged` axes become one.
  void take(Table& table, const lathe_tensor& member, std::span<const std::int64_t> shape,
            int merged = 1) const;
  void take(Table& table, const lathe_tensor& member,
            std::initializer_list<std::int64_t> shape) const {
    take(table, member, std::span(shape));
  }

  // `requests` is negative where the slots alone tell their number. Returns that number.
  template <class Args>
  std::int64_t take_slots(Slots& slots, const Args& args, std::int64_t requests) const {
    slots.layout = checked_layout(args.beams, args.max_length);
    return take_slots(slots, args.state, args.slots, requests);
  }

  // Returns its positions.
  u32 take_indirection(Table& table, const lathe_tensor& member, const Slots& slots) const;

 private:
  std::int64_t take_slots(Slots& slots, const lathe_tensor& state, const lathe_tensor& indices,
                          std::int64_t requests) const;

  ops::Call& call_;
};

}  // namespace lathe::beam
