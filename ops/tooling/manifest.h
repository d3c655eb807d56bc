// Manifests and problems: JSON that names ops and their fields.
#pragma once

#include <string_view>
#include <vector>

#include "lathe/tools.h"
#include "ops/common/op.h"

namespace lathe::tooling {

constexpr int kManifestVersion = 1;
constexpr std::size_t kMaxSpecs = 10000;

// Appends the manifest's entries, with their lists multiplied out. Errors name the file and place.
void read_manifest(const lathe_manifest& manifest, std::vector<ops::Spec>& specs);

ops::Spec parse_problem(const char* text);

}  // namespace lathe::tooling
