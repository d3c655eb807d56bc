// Turns a call's Python values into its op's C struct.
#pragma once

#include <string>

#include "python/binding/arrays.h"
#include "python/binding/fields.h"

namespace lathe::python {

int32_t integer_of(const char* op, const char* name, PyObject* value);

void set_field(const char* op, const Field& field, PyObject* value, void* member, Arrays& arrays);

// One call's arguments, as the op's C struct.
template <class Family>
struct Arguments {
  // The caller has checked the count.
  Arguments(const char* op, PyObject* const* values) : arrays(op, *values) {
    args.struct_size = sizeof(args);
    for (const Field& field : Family::kFields) {
      set_field(op, field, *++values, &member<char>(field), arrays);
    }
  }

  template <class T>
  T& member(const Field& field) {
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(&args) + field.offset);
  }

  // All that a workspace's size can depend on.
  std::string shapes() {
    std::string text;
    const auto add = [&](std::int64_t number) {
      text.append(reinterpret_cast<char*>(&number), sizeof(number));
    };
    add(configurations);
    add(arrays.device());
    for (const Field& field : Family::kFields) {
      if (field.kind == Field::Kind::integer) add(member<int32_t>(field));
      if (field.kind == Field::Kind::text && member<const char*>(field) != nullptr)
        text += member<const char*>(field);
      if (field.kind != Field::Kind::tensor && field.kind != Field::Kind::output) continue;
      const lathe_tensor& tensor = member<lathe_tensor>(field);
      add(reinterpret_cast<std::intptr_t>(tensor.data) % 16 +
          std::int64_t{16} * (tensor.dtype + 16 * tensor.rank));
      for (int axis = 0; axis < tensor.rank; ++axis) {
        add(tensor.shape[axis]);
        add(tensor.strides[axis]);
      }
    }
    return text;
  }

  template <class Function>
  void pass_to(const Function& function) const {
    arrays.call_on_stream(
        [&](lathe_context* held, lathe_stream stream) { return function(held, &args, stream); });
  }

  Arrays arrays;
  typename Family::Args args{};
};

}  // namespace lathe::python
