// Manifests and problems: JSON that names ops and their fields.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "jit/user_template.h"
#include "ops/core/problem.h"
#include "tools/documents/json.h"

namespace lathe::tools {

constexpr int kManifestVersion = 1;
constexpr std::size_t kMaxProblems = 10000;
constexpr const char* kManifestExample =
    R"({"version": 1, "ops": [{"op": "rms_norm", "hidden": [4096, 7168], "dtype": "bf16"}]})";

struct ManifestEntry {
  ops::Problem problem;
  std::string config;  // empty unless one is forced

  const char* forced() const { return config.empty() ? nullptr : config.c_str(); }
};

// What a manifest asks for, with its lists multiplied out.
struct Manifest {
  std::vector<ManifestEntry> entries;
  std::vector<jit::UserTemplate> templates;
  std::size_t template_bytes = 0;  // that have been read
};

// Errors name the file and the place.
Manifest read_manifests(const lathe_manifest* files, std::size_t count);

// Fails as reading it from a file in that folder would.
void check_manifest(std::string_view text, const std::filesystem::path& folder);

const ops::Op& op_named(const Json& value);
ops::Problem problem_of(const Json& problem);
ops::Problem parse_problem(const char* text);

}  // namespace lathe::tools
