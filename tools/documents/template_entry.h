// A user's template as an entry of a manifest.
#pragma once

#include <filesystem>

#include "tools/documents/manifest.h"

namespace lathe::tools {

// Its paths start from `folder`.
void expand_template(const Json& entry, const std::filesystem::path& folder, Manifest& manifest);

}  // namespace lathe::tools
