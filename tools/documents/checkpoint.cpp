#include "tools/documents/checkpoint.h"

#include <fstream>
#include <map>
#include <set>

#include "tools/documents/json.h"

namespace lathe::tools {
namespace {

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

// The file starts with the length of a JSON text, which lists its tensors.
nlohmann::json header_of(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::uint64_t bytes = 0;
  file.read(reinterpret_cast<char*>(&bytes), sizeof(bytes));
  std::string text(file && bytes <= kMaxHeaderBytes ? bytes : 0, ' ');
  file.read(text.data(), std::ssize(text));
  if (!file || text.empty())
    reject("it is no whole safetensors file, so the model's dtype is unknown; name one");
  return parse_foreign_document(text);
}

}  // namespace

std::optional<std::string> checkpoint_dtype(const std::filesystem::path& folder) {
  std::set<std::filesystem::path> files;
  std::error_code unused;
  for (const auto& entry : std::filesystem::directory_iterator(folder, unused)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("model") && name.ends_with(".safetensors")) files.insert(entry.path());
  }
  if (files.empty()) return std::nullopt;
  const std::map<nlohmann::json, std::string> names{
      {"BF16", "bf16"}, {"F16", "fp16"}, {"F32", "fp32"}, {"F64", "fp64"}};
  const std::filesystem::path& first = *files.begin();
  for (const nlohmann::json& tensor : at_place(first, [&] { return header_of(first); })) {
    if (tensor.contains("dtype") && names.contains(tensor["dtype"]))
      return names.at(tensor["dtype"]);
  }
  return std::nullopt;
}

}  // namespace lathe::tools
