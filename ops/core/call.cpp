#include "ops/core/call.h"

#include <algorithm>

namespace lathe::ops {
namespace {

void check_choice(const Argument& argument, std::int64_t value) {
  if (value >= 0 && value < std::ssize(argument.words)) return;
  std::string list;
  for (std::size_t i = 0; i < argument.words.size(); ++i)
    append_item(list, concat(i, " (", argument.words[i], ")"));
  reject(argument.member.name, " must be one of ", list, ", got ", value);
}

}  // namespace

const Argument& Tensors::argument_of(const lathe_tensor& view) const {
  for (const Argument& argument : op_.arguments) {
    if (argument.member.offset == offset_of(&view)) return argument;
  }
  fail(LATHE_ERROR_INTERNAL, "a tensor is no member of the op's struct");
}

BoundParams::BoundParams(const Op& op) : blocks_(ceil_div(op.params_bytes, sizeof(Block))) {
  relocations_.reserve(op.params_bytes / sizeof(void*));
}

void BoundParams::clear() {
  std::ranges::fill(blocks_, Block{});
  relocations_.clear();
}

void BoundParams::add_pointer(void* slot, const void* args, std::size_t source, std::size_t shift) {
  const std::size_t place = static_cast<char*>(slot) - static_cast<char*>(data());
  if (place >= blocks_.size() * sizeof(Block))
    fail(LATHE_ERROR_INTERNAL, "a pointer's slot lies outside the params");
  relocations_.push_back(
      {static_cast<std::uint32_t>(place), static_cast<std::uint32_t>(source), shift});
  apply(relocations_.back(), args);
}

bool BoundParams::points_at(std::size_t source) const {
  return std::ranges::count(relocations_, source, &Relocation::source) > 0;
}

Call::Call(const Op& op, const void* args, Data data, BoundParams& params)
    : Tensors(op, args), data_(data), params_(params) {
  params.clear();
  for (const Argument& argument : op.arguments) {
    if (argument.is_tensor()) check_tensor(argument);
    if (argument.role == Argument::Role::choice) check_choice(argument, argument.member.get(args));
    if (argument.role == Argument::Role::reserved && argument.member.get(args) != 0)
      reject(argument.member.name, " must be zero");
  }
}

void Call::check_tensor(const Argument& argument) const {
  const Tensor tensor{argument.member.name, argument.tensor_in(args())};
  const bool is_used = argument.variants.hold(variant());
  if (!tensor.present() && tensor.view.data == nullptr && tensor.rank() == 0) {
    if (is_used && argument.is_required) require(tensor);
    return;
  }
  if (!is_used) reject(tensor.name, " must be absent: this op has none");
  check_well_formed(tensor, argument.dtypes);
  if (has_data() && tensor.view.data == nullptr && count_elements(tensor) > 0)
    reject(tensor.name, " has a null data pointer");
}

void Call::require_all_pointed() const {
  for (const Argument& argument : op_.arguments) {
    if (argument.is_tensor() && count_elements({"", argument.tensor_in(args())}) > 0 &&
        !params_.points_at(offset_of(&argument.tensor_in(args()).data))) {
      fail(LATHE_ERROR_INTERNAL, "no kernel is given ", argument.member.name);
    }
  }
}

const void* Call::first_address() const {
  for (const Argument& argument : op_.arguments) {
    if (argument.is_tensor() && argument.tensor_in(args()).data != nullptr)
      return argument.tensor_in(args()).data;
  }
  return nullptr;
}

}  // namespace lathe::ops
