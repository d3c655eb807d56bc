// Manifests and problems: JSON that names ops and their fields.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "ops/common/op.h"
#include "ops/tooling/json.h"
#include "ops/user/template.h"

namespace lathe::tooling {

constexpr int kManifestVersion = 1;
constexpr std::size_t kMaxSpecs = 10000;
constexpr const char* kManifestExample =
    R"({"version": 1, "ops": [{"op": "rms_norm", "hidden": [4096, 7168], "dtype": "bf16"}]})";

// With the lists multiplied out.
struct Manifest {
  std::vector<ops::Spec> specs;
  std::vector<user::Template> templates;
  std::size_t template_bytes = 0;  // that have been read
};

// Errors name the file and the place.
Manifest read_manifests(const lathe_manifest* files, std::size_t count);

// Fails as reading it from a file in that folder would.
void check_manifest(std::string_view text, const std::filesystem::path& folder);

ops::Spec problem_of(const Json& problem);
ops::Spec parse_problem(const char* text);

}  // namespace lathe::tooling
