// What a model's weights say where its config is silent.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace lathe::tools {

// That of the first tensor of 16 bits or more in the folder's first safetensors file, which is the
// one that transformers loads the model in. Nothing if there is no such tensor.
std::optional<std::string> checkpoint_dtype(const std::filesystem::path& folder);

}  // namespace lathe::tools
