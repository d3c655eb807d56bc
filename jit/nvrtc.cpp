#include "jit/nvrtc.h"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <mutex>
#include <optional>
#include <vector>

#include "base/text.h"
#include "jit/fork_guard.h"
#include "jit/shared_library.h"

namespace lathe::jit {
namespace {

struct Known {
  std::mutex mutex;
  std::vector<std::string> added_paths;
  std::deque<Nvrtc> opened;
};

Known& known() {
  static Known& state = *new Known;
  return state;
}

std::vector<std::string> candidates() {
  const std::string chosen = environment("LATHE_NVRTC_LIBRARY");
  if (!chosen.empty()) return {chosen};
  std::vector<std::string> paths = known().added_paths;
  for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    paths.emplace_back(name);
    for (const std::string& home :
         {environment("CUDA_HOME"), environment("CUDA_PATH"), std::string("/usr/local/cuda")}) {
      if (!home.empty()) paths.push_back(concat(home, "/lib64/", name));
    }
#ifdef LATHE_BUILD_NVRTC_DIR
    // The one that this build took its headers from.
    paths.push_back(concat(LATHE_BUILD_NVRTC_DIR, "/", name));
#endif
  }
  return paths;
}

// NVRTC opens its builtins by bare name, which misses the copy beside it unless that is loaded.
void open_builtins(const Nvrtc& api) {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::canonical(api.path, error).parent_path();
  std::string unused;
  open_library(folder / ("libnvrtc-builtins.so." + api.version.text()), unused);
}

std::optional<Nvrtc> open(const std::string& path, std::string& reasons) {
  void* library = open_library(path, reasons);
  if (library == nullptr) return std::nullopt;
  Nvrtc api;
  bool whole = true;
#define LATHE_FIND(field, name)                                               \
  api.field = reinterpret_cast<decltype(api.field)>(::dlsym(library, #name)); \
  whole = whole && api.field != nullptr;
  LATHE_NVRTC_FUNCTIONS(LATHE_FIND)
#undef LATHE_FIND
  int major = 0;
  int minor = 0;
  if (whole) api.get_version(&major, &minor);
  api.version = {static_cast<unsigned>(major), static_cast<unsigned>(minor)};
  if (!api.is_at_least(12, 4)) {
    append_item(reasons, path + " is not NVRTC 12.4 or later", "; ");
    return std::nullopt;
  }
  api.path = file_of(api.get_version);
  open_builtins(api);
  return api;
}

}  // namespace

bool Nvrtc::supports(const Architecture& architecture) const {
  int count = 0;
  count_targets(&count);
  std::vector<int> targets(count);
  list_targets(targets.data());
  return std::ranges::count(targets, compiled_for(&architecture)->number()) > 0;
}

const Nvrtc& nvrtc(int driver_major, const Architecture& architecture) {
  const ForkGuard guard;
  const std::scoped_lock lock(known().mutex);
  std::string reasons;
  const auto loads = [&](const Nvrtc& api) {
    return api.version.major <= static_cast<unsigned>(driver_major);
  };
  const auto suits = [&](const Nvrtc& api) {
    if (loads(api) && api.supports(architecture)) return true;
    append_item(reasons,
                concat(api.path, " is NVRTC ", api.version.text(),
                       loads(api) ? concat(", which cannot compile for ", architecture.name)
                                  : concat(", too new for this driver for CUDA ", driver_major)),
                "; ");
    return false;
  };
  // Those that do not suit are kept too, so that no choice depends on which came before it.
  std::deque<Nvrtc>& opened = known().opened;
  for (const Nvrtc& api : opened) {
    if (suits(api)) return api;
  }
  for (const std::string& path : candidates()) {
    const std::optional<Nvrtc> api = open(path, reasons);
    if (!api || std::ranges::count(opened, api->path, &Nvrtc::path) > 0) continue;
    if (suits(opened.emplace_back(*api))) return opened.back();
  }
  const auto any = std::ranges::find_if(opened, loads);
  if (architecture.cubins == Cubins::or_ptx && any != opened.end()) return *any;
  fail(LATHE_ERROR_NO_COMPILER, "no usable NVRTC: ", reasons,
       ". Install the CUDA toolkit or NVIDIA's wheel (pip install nvidia-cuda-nvrtc, or "
       "nvidia-cuda-nvrtc-cu12 for CUDA 12), or set LATHE_NVRTC_LIBRARY to its libnvrtc.so.");
}

void add_nvrtc_path(const std::string& path) {
  const ForkGuard guard;
  const std::scoped_lock lock(known().mutex);
  known().added_paths.push_back(path);
}

}  // namespace lathe::jit
