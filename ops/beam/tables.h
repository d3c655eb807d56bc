// Checks the family's tensors, and gives the kernels' views of them.
#pragma once

#include "ops/beam/problem.h"
#include "ops/common/overlap.h"

namespace lathe::beam {

using ops::Access;

class Tables {
 public:
  explicit Tables(ops::Data data) : overlaps(data), data_(data) {}

  // Of a tensor that must be there, before its shape is looked at.
  void require(const ops::Argument& argument, int least_rank, int most_rank,
               const char* axes) const;

  // It may be absent. The first `merged` axes become one.
  Table view(const ops::Argument& argument, std::span<const std::int64_t> shape, Access access,
             int merged = 1);
  Table view(const ops::Argument& argument, std::initializer_list<std::int64_t> shape,
             Access access) {
    return view(argument, std::span(shape), access);
  }

  // `requests` is negative where the slots alone tell their number, and is then set.
  template <class Args>
  Slots slots(const Args& args, std::int64_t& requests, Access access) {
    if (args.reserved != 0) reject("reserved must be zero");
    return slots(args.state, args.slots, checked_layout(args.beams, args.max_length), requests,
                 access);
  }

  // It may be absent, and `positions` then stays as it is.
  Table indirection(const lathe_tensor& tensor, const Slots& slots, u32& positions);

  ops::OverlapCheck overlaps;

 private:
  Slots slots(const lathe_tensor& state, const lathe_tensor& indices, SlotLayout layout,
              std::int64_t& requests, Access access);

  ops::Data data_;
};

// Fails outside 1 to `most`.
int checked_size(const char* what, std::int64_t size, std::int64_t most);

// Puts a call's pointers into the tables of an earlier one.
inline void point(std::initializer_list<std::pair<Table*, const lathe_tensor*>> pairs) {
  for (const auto& [table, tensor] : pairs) table->data = static_cast<char*>(tensor->data);
}

}  // namespace lathe::beam
