// The ops' structs, as the library describes them. The extension knows no op of its own.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "python/binding/module.h"

namespace lathe::python {

struct Argument {
  enum class Role { input, output, updated, flag, choice, integer, real, config, workspace };

  std::string name;
  Reference key;  // the name in Python
  Role role;
  int number;  // in the library's list, which also has what Python cannot set
  std::size_t offset;
  std::size_t bytes;
  bool zero_means_default;
  std::vector<std::string> words;
};

// Some of an op's arguments, by their indices. A call gives few, and visits only those.
class Places {
 public:
  void add(std::size_t place) { bits_ |= std::uint64_t{1} << place; }
  bool has(std::size_t place) const { return (bits_ >> place & 1) != 0; }

  Places among(Places others) const {
    others.bits_ &= bits_;
    return others;
  }

  // In rising order.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (std::uint64_t left = bits_; left != 0; left &= left - 1)
      visit(static_cast<std::size_t>(std::countr_zero(left)));
  }

 private:
  std::uint64_t bits_ = 0;
};

struct Op {
  // A call's values and struct lie on the stack. The module refuses to load if an op needs more.
  static constexpr std::size_t kMaxArguments = 64;  // the bits of Places
  static constexpr std::size_t kMaxStructBytes = 8192;

  std::string name;
  int number;
  std::size_t struct_size;
  std::vector<Argument> arguments;
  Reference places;  // a dict from each argument's name to its index here
  Places tensors;
  Places written;   // of the tensors
  Places floating;  // of the tensors: only these can need a gradient
  Places options;
  const Argument* workspace = nullptr;
  std::size_t workspace_bytes_offset = 0;
  mutable std::size_t last_workspace_bytes = 0;

  [[noreturn]] void refuse_keyword(PyObject* key) const;
  std::size_t place_of(PyObject* key) const;
  std::size_t place_of(int argument_number) const;
};

struct OpTable {
  std::string listing;  // the report of lathe_list_ops
  std::vector<Op> ops;
  Reference places;                 // a dict from each op's name to its index
  std::vector<std::string> dtypes;  // by lathe_dtype, as NumPy and PyTorch spell them

  const Op& operator[](PyObject* name) const;
};

const OpTable& op_table();

}  // namespace lathe::python
