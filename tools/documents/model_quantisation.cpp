#include "tools/documents/model_quantisation.h"

#include <algorithm>
#include <map>

#include "base/text.h"

namespace lathe::tools {
namespace {

using Foreign = nlohmann::json;

// Null if there is none.
const Foreign& member(const Foreign& object, std::string_view key) {
  static const Foreign none;
  for (auto item = object.begin(); object.is_object() && item != object.end(); ++item) {
    if (folded(item.key()) == key) return *item;
  }
  return none;
}

std::string word(const Foreign& object, std::string_view key) {
  const Foreign& value = member(object, key);
  return value.is_string() ? folded(value.get<std::string>()) : "";
}

Json format(const char* quant) { return {{"quant", quant}}; }

Json grouped(const Foreign& size) {
  if (!size.is_number() || size == 128) return format("fp8_group");
  return {{"quant", "fp8_group"}, {"quant_group", size}};
}

// By a quant_method, or one of ModelOpt's quant_algo.
Json by_name(const std::string& name) {
  static const std::map<std::string, const char*> formats{
      {"fp8", "fp8_tensor"},       {"fp8_per_channel_per_token", "fp8_token"},
      {"fbgemm_fp8", "fp8_token"}, {"w8a8_fp8", "fp8_token"},
      {"fp8_pb_wo", "fp8_group"},  {"w8a8_int8", "int8_token"},
      {"mxfp8", "mxfp8"},          {"nvfp4", "nvfp4"}};
  return formats.contains(name) ? format(formats.at(name)) : Json();
}

Json by_method(const Foreign& config) {
  const std::string method = word(config, "quant_method");
  if (method != "fp8" || word(config, "activation_scheme") == "static") return by_name(method);
  const Foreign& block = member(config, "weight_block_size");
  return block.is_array() && !block.empty() ? grouped(block.back()) : format("fp8_token");
}

// By the input_activations of compressed-tensors.
Json by_description(const Foreign& inputs) {
  const Foreign& bits = member(inputs, "num_bits");
  const Foreign& group = member(inputs, "group_size");
  const bool is_dynamic = member(inputs, "dynamic") == true;
  if (word(inputs, "type") == "int") {
    const bool is_served = bits == 8 && is_dynamic && member(inputs, "symmetric") != false;
    return is_served ? format("int8_token") : Json();
  }
  if (bits == 4 && group == 16) return format("nvfp4");
  if (bits != 8) return {};
  if (group == 32 && word(inputs, "scale_dtype").ends_with("uint8")) return format("mxfp8");
  if (group.is_number() && group > 0) return grouped(group);
  return format(is_dynamic ? "fp8_token" : "fp8_tensor");
}

}  // namespace

std::vector<Json> activation_formats(const Foreign& quantization_config) {
  std::vector<Json> formats;
  const auto add = [&](const Json& found) {
    if (!found.is_null() && std::ranges::count(formats, found) == 0) formats.push_back(found);
  };
  add(by_method(quantization_config));
  add(by_name(word(quantization_config, "quant_algo")));
  for (const Foreign& layer : member(quantization_config, "quantized_layers"))
    add(by_name(word(layer, "quant_algo")));
  for (const Foreign& group : member(quantization_config, "config_groups"))
    add(by_description(member(group, "input_activations")));
  return formats;
}

}  // namespace lathe::tools
