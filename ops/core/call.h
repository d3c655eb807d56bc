// One call's arguments, as an op's hooks see them.
#pragma once

#include <cstddef>
#include <vector>

#include "ops/core/op.h"
#include "ops/core/tensor.h"

namespace lathe::ops {

// Gives the tensors in an op's struct their names.
class Tensors {
 public:
  Tensors(const Op& op, const void* args) : op_(op), args_(args) {}

  const void* args() const { return args_; }
  int variant() const { return op_.variant; }

  // These take a member of the struct.
  const Argument& argument_of(const lathe_tensor& view) const;
  Tensor operator[](const lathe_tensor& view) const {
    return {argument_of(view).member.name, view};
  }

 protected:
  std::size_t offset_of(const void* member) const {
    return static_cast<const char*>(member) - static_cast<const char*>(args_);
  }

  const Op& op_;

 private:
  const void* args_;
};

// A call's kernel parameters, with a note of where each pointer in them comes from. So they also
// serve a later call that differs only in its pointers.
class BoundParams {
 public:
  // All its memory is taken here.
  explicit BoundParams(const Op& op);

  void* data() { return blocks_.data(); }
  void clear();

  // The pointer at `slot` is the one at `source` bytes into the arguments, plus `shift`.
  void add_pointer(void* slot, const void* args, std::size_t source, std::size_t shift);
  bool points_at(std::size_t source) const;

  void relocate(const void* args) {
    for (const Relocation& relocation : relocations_) apply(relocation, args);
  }

 private:
  struct alignas(TensorMap) Block {
    std::byte bytes[alignof(TensorMap)];
  };
  struct Relocation {
    std::uint32_t slot;
    std::uint32_t source;
    std::size_t shift;
  };

  void apply(const Relocation& relocation, const void* args) {
    std::uintptr_t address = 0;
    std::memcpy(&address, static_cast<const char*>(args) + relocation.source, sizeof(address));
    address += relocation.shift;
    std::memcpy(static_cast<char*>(data()) + relocation.slot, &address, sizeof(address));
  }

  std::vector<Block> blocks_;
  std::vector<Relocation> relocations_;
};

// Whether a call will touch its tensors, or only asks about their shapes.
enum class Data { needed, ignored };

class Call : public Tensors {
 public:
  // Makes the checks that follow from the table. So a hook finds each tensor well formed, of an
  // accepted dtype and present if it is required, and each choice within its range.
  Call(const Op& op, const void* args, Data data, BoundParams& params);

  bool has_data() const { return data_ == Data::needed; }
  void* params() { return params_.data(); }

  // Pointers get into the params through these two alone. An absent tensor gives null.
  template <class T>
  void point(T*& slot, const Tensor& tensor) {
    if (tensor.present()) params_.add_pointer(&slot, args(), offset_of(&tensor.view.data), 0);
  }
  template <class T>
  void point_into_workspace(T*& slot, std::size_t offset = 0) {
    const Argument& workspace = *op_.find_argument(Argument::Role::workspace);
    params_.add_pointer(&slot, args(), workspace.member.offset, offset);
  }

  // The arguments are right, but there is nothing to compute.
  void skip_if(bool is_empty) { is_skipped_ = is_empty; }
  bool is_skipped() const { return is_skipped_; }

  // Fails if the hooks have left a tensor out, which a repeated call would then not refresh.
  void require_all_pointed() const;

  // The first tensor's address, which tells the device on a thread with no CUDA context.
  const void* first_address() const;

 private:
  void check_tensor(const Argument& argument) const;

  Data data_;
  BoundParams& params_;
  bool is_skipped_ = false;
};

}  // namespace lathe::ops
