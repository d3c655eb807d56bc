#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "jit/compiler.h"
#include "tools/tools.h"

namespace lathe::tools {
namespace {

// Each check gives what it found. Its "problem", if it has one, also says how to mend it.
template <class Check>
Json attempt(const Check& check) {
  try {
    return check();
  } catch (const Error& error) {
    return {{"found", false}, {"problem", error.what()}};
  }
}

Json check_driver() {
  const jit::Driver& api = jit::driver();
  jit::devices();
  return {{"found", true},
          {"path", api.path},
          {"cuda_version", concat(api.major(), ".", api.version % 1000 / 10)}};
}

Json check_gpus() {
  Json gpus = Json::array();
  for (const jit::Device& device : jit::devices()) {
    Json gpu = attempt([&] { return Json{{"target", device.target().architecture->name}}; });
    gpu.erase("found");
    gpu["ordinal"] = device.ordinal;
    gpu["name"] = device.name;
    gpu["sm_count"] = device.sm_count;
    gpus.push_back(gpu);
  }
  return gpus;
}

// It names the one for the first GPU. Other targets may have another.
Json check_compiler(int driver_major, const jit::Architecture& first) {
  const jit::Nvrtc& compiler = jit::nvrtc(driver_major, first);
  // Only a compile shows whether its builtins are there.
  jit::compile(compiler, jit::make_source("doctor", "trial",
                                          "extern \"C\" __global__ void trial(int*) {}", first));
  Json targets = Json::array();
  for (const jit::Architecture& architecture : jit::architectures()) {
    attempt([&] {
      jit::nvrtc(driver_major, architecture);
      targets.push_back(architecture.name);
      return Json();
    });
  }
  return {{"found", true},
          {"path", compiler.path},
          {"version", compiler.version.text()},
          {"targets", targets}};
}

Json check_cache(const jit::Settings& settings) {
  if (!settings.store) {
    return {{"found", false},
            {"problem",
             "there is no cache folder, so every process compiles its kernels again. "
             "Set LATHE_CACHE_DIR, XDG_CACHE_HOME or HOME."}};
  }
  const std::filesystem::path& directory = settings.store->directory();
  std::error_code unused;
  std::filesystem::path nearest = directory;
  while (!std::filesystem::exists(nearest, unused) && nearest.has_relative_path()) {
    nearest = nearest.parent_path();
  }
  const bool is_folder = std::filesystem::is_directory(nearest, unused);
  const bool writable = is_folder && ::access(nearest.c_str(), W_OK | X_OK) == 0;
  const bool exists = is_folder && nearest == directory;
  Json found{
      {"found", true}, {"path", directory.string()}, {"exists", exists}, {"writable", writable}};
  if (!writable && (settings.jit || !exists)) {
    found["problem"] =
        concat(nearest.string(), is_folder ? " cannot be written" : " is not a folder",
               ", so new kernels are not kept. Set LATHE_CACHE_DIR to another folder, "
               "or LATHE_JIT=off to serve from a baked cache.");
  }
  return found;
}

}  // namespace

Json doctor(const jit::Settings& settings) {
  const Json driver = attempt(check_driver);
  const bool has_driver = driver["found"];
  const Json gpus = has_driver ? check_gpus() : Json::array();
  const auto served = std::find_if(gpus.begin(), gpus.end(),
                                   [](const Json& gpu) { return gpu.contains("target"); });
  const bool has_gpu = served != gpus.end();
  const Json compiler = attempt([&] {
    return check_compiler(has_driver ? jit::driver().major() : jit::kAnyDriver,
                          has_gpu ? jit::architecture_named(text_at(*served, "target"))
                                  : jit::architectures().front());
  });
  const Json cache = check_cache(settings);

  const bool has_compiler = compiler["found"];
  return {{"version", LATHE_VERSION_TEXT},
          {"driver", driver},
          {"gpus", gpus},
          {"nvrtc", compiler},
          {"cache", cache},
          {"jit", settings.jit},
          {"can_bake", has_compiler && cache.value("writable", false)},
          {"can_run", has_gpu && (settings.jit ? has_compiler : cache.value("exists", false))}};
}

}  // namespace lathe::tools
