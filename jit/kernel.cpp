#include "jit/kernel.h"

#include "base/error.h"

namespace lathe::jit {
namespace {

// A member with a row for each variant is still given once.
std::string initializer_of(std::span<const Field> fields, const char* owner) {
  std::string members;
  const Field* last = nullptr;
  for (const Field& field : fields) {
    if (last != nullptr && last->member.offset == field.member.offset) continue;
    last = &field;
    const char* type = field.kind == Field::Kind::dtype ? "DType" : field.enumeration;
    const std::string value =
        field.role == Field::Role::nested
            ? initializer_of({field.inner, field.inner_count}, owner + field.member.offset)
        : type == nullptr ? concat(field.member.get(owner))
                          : concat(type, "(", field.member.get(owner), ")");
    append_item(members, concat(".", field.member.name, " = ", value));
  }
  return "{" + members + "}";
}

bool is_main_dtype(const Field& field) { return field.name == std::string_view("dtype"); }

// Such as "_hidden4096", "_weight_bf16" or "_residual". Zero, false and none leave no trace.
std::string name_part(const Field& field, std::int64_t value) {
  if (value == 0 || field.role == Field::Role::variant) return "";
  if (field.kind == Field::Kind::flag) return concat("_", field.name);
  if (field.kind == Field::Kind::integer) return concat("_", field.name, value);
  return concat(is_main_dtype(field) ? "" : concat("_", field.name), "_", field.word_for(value));
}

}  // namespace

Source render(const Kernel& kernel, const Architecture& architecture) {
  const KernelTemplate& from = *kernel.source;
  const auto* config = static_cast<const char*>(kernel.config.data());
  const char* op = from.op;
  std::string parts = from.stage;
  std::int64_t main_dtype = 0;
  for (const Field& field : flattened(from.fields, 0)) {
    const std::int64_t value = field.member.get(config);
    if (field.role == Field::Role::variant) op = field.words[value];
    if (is_main_dtype(field)) main_dtype = value;
    const std::int64_t usual = field.fallback == Field::kSame ? main_dtype : field.fallback;
    // A tensor that is always there is named only for an unusual dtype.
    if (field.kind != Field::Kind::dtype || field.may_be_none || value != usual)
      parts += name_part(field, value);
  }
  const std::string name = op + parts;
  const std::string bounds = concat(kernel.threads, ", ", kernel.resident_blocks);
  // The driver would not notice Params of another size than the host's, hence the assertion.
  std::string text = concat(
      "#include \"", from.header, "\"\n\nusing namespace lathe;\n\n",                          //
      "constexpr ", from.config_type, " kConfig", initializer_of(from.fields, config), ";\n",  //
      "static_assert(sizeof(", from.params_type, ") == ", from.params_bytes, ");\n\n",         //
      "extern \"C\" __global__ void __launch_bounds__(", bounds, ")\n",                        //
      name, "(const __grid_constant__ ", from.params_type, " params) {\n  ",                   //
      from.function, "<kConfig>(params);\n}\n");
  return make_source(op, name, std::move(text), architecture);
}

}  // namespace lathe::jit
