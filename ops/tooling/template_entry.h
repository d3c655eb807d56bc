// A user's template as an entry of a manifest.
#pragma once

#include <filesystem>

#include "ops/tooling/manifest.h"

namespace lathe::tooling {

// Its paths start from `folder`.
void expand_template(const Json& entry, const std::filesystem::path& folder, Manifest& manifest);

}  // namespace lathe::tooling
