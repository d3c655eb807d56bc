#include "jit/kernel.h"

#include "jit/error.h"

namespace lathe::jit {

Source render(const Kernel& kernel, const Architecture& architecture) {
  const KernelTemplate& from = *kernel.source;
  const Specialisation special = from.specialise(kernel);
  const std::string bounds = concat(kernel.threads, ", ", special.resident_blocks);
  // The driver would not notice Params of another size than the host's, hence the assertion.
  std::string text =
      concat("#include \"", from.header, "\"\n\nusing namespace lathe;\n\n",                   //
             "constexpr ", from.config_type, " kConfig", special.initializer, ";\n",           //
             "static_assert(sizeof(", from.params_type, ") == ", from.params_bytes, ");\n\n",  //
             "extern \"C\" __global__ void __launch_bounds__(", bounds, ")\n",                 //
             special.name, "(const __grid_constant__ ", from.params_type, " params) {\n  ",    //
             from.function, "<kConfig>(params);\n}\n");
  return make_source(special.op, special.name, std::move(text), architecture);
}

Initializer& Initializer::add(const char* field, int value) {
  return add_text(field, std::to_string(value));
}

Initializer& Initializer::add(const char* field, const Initializer& nested) {
  return add_text(field, nested.text());
}

Initializer& Initializer::add_text(const char* field, const std::string& value) {
  append_item(fields_, concat(".", field, " = ", value));
  return *this;
}

}  // namespace lathe::jit
