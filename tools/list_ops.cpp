// The registry's tables as JSON, for the command line and for bindings.
#include "tools/documents/fields.h"
#include "tools/tools.h"

namespace lathe::tools {
namespace {

const char* name_of(ops::Argument::Role role) {
  using enum ops::Argument::Role;
  switch (role) {
    case input: return "input";
    case output: return "output";
    case updated: return "updated";
    case flag: return "flag";
    case choice: return "choice";
    case integer: return "integer";
    case real: return "real";
    case config: return "config";
    case workspace: return "workspace";
    case workspace_bytes: return "workspace_bytes";
    case reserved: break;
  }
  return "reserved";
}

Json describe(const Field& field) {
  Json values = Json::array();
  for (const std::int64_t value : listed_values(field))
    values.push_back(ops::value_json(field, value));
  const bool is_required = field.fallback == Field::kRequired;
  Json described{{"name", field.name},
                 {"help", field.help},
                 {"values", values},
                 {"default", is_required ? Json() : ops::value_json(field, field.fallback)},
                 {"run_time", field.role == Field::Role::size}};
  if (field.alias != nullptr) described["alias"] = field.alias;
  if (field.kind == Field::Kind::integer) described["range"] = {field.least, field.most};
  for (const char* model : field.models) {
    if (model != nullptr) described["same_as"].push_back(model);
  }
  return described;
}

Json describe(const ops::Argument& argument, int variant) {
  Json dtypes = Json::array();
  for (std::size_t code = 0; code < kDTypes.size(); ++code) {
    if (argument.is_tensor() && argument.dtypes.holds(static_cast<DType>(code)))
      dtypes.push_back(kDTypes[code].long_name);
  }
  return {{"name", argument.member.name},
          {"role", name_of(argument.role)},
          {"offset", argument.member.offset},
          {"bytes", argument.member.bytes},
          {"used", argument.variants.hold(variant)},
          {"required", argument.is_required},
          {"dtypes", dtypes},
          {"zero_means_default", argument.zero_means_default},
          {"words", std::vector<std::string>(argument.words.begin(), argument.words.end())}};
}

}  // namespace

Json list_ops() {
  Json report;
  for (const ops::Op* op : ops::registry()) {
    Json described{{"name", op->name},
                   {"summary", op->summary},
                   {"fields", Json::array()},
                   {"struct_size", op->args_bytes}};
    for (const Field& field : op->fields) described["fields"].push_back(describe(field));
    for (const ops::Argument& argument : op->arguments)
      described["arguments"].push_back(describe(argument, op->variant));
    report["ops"].push_back(std::move(described));
  }
  for (const DTypeInfo& dtype : kDTypes) report["dtypes"].push_back(dtype.long_name);
  return report;
}

}  // namespace lathe::tools
