#include "jit/compiler.h"

#include <pthread.h>

#include <array>
#include <charconv>
#include <csignal>
#include <future>
#include <mutex>
#include <set>

#include "base/error.h"
#include "jit/fork_guard.h"

namespace lathe::jit {
namespace {

class Program {
 public:
  Program(const Nvrtc& api, const char* text, std::span<const Header> headers) : api_(api) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const Header& header : headers) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    check(api.create(&handle_, text, "kernel.cu", static_cast<int>(headers.size()), texts.data(),
                     names.data()));
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { api_.destroy(&handle_); }

  // The options added here leave the cubin as it is, so they are not in the key.
  nvrtcResult compile(std::span<const std::string> source_options) {
    std::vector<const char*> options{"--no-source-include", "--modify-stack-limit=false",
                                     "--ptxas-options=-v"};
    // Its own cache calls cuInit, which breaks a later fork. Older versions reject the flag.
    if (api_.is_at_least(12, 9)) options.push_back("--no-cache");
    for (const std::string& option : source_options) options.push_back(option.c_str());
    return api_.compile(handle_, static_cast<int>(options.size()), options.data());
  }

  std::string log() const {
    const std::string text = read(api_.log_size, api_.log);
    return text.substr(0, text.find('\0'));
  }

  std::string cubin() const { return read(api_.cubin_size, api_.cubin); }
  std::string ptx() const { return read(api_.ptx_size, api_.ptx); }

 private:
  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail(LATHE_ERROR_COMPILE, "NVRTC: ", api_.error_string(result));
  }

  std::string read(decltype(Nvrtc::log_size) size_of, decltype(Nvrtc::log) copy) const {
    std::size_t size = 0;
    check(size_of(handle_, &size));
    std::string bytes(size, '\0');
    check(copy(handle_, bytes.data()));
    return bytes;
  }

  const Nvrtc& api_;
  nvrtcProgram handle_ = nullptr;
};

// Up to 13.0 at least, NVRTC's first compile takes these signals over while it parses, and gives
// them back without their flags. So the first is one that ends at once, and they are put right.
void prime(const Nvrtc& api) {
  static std::mutex mutex;
  static auto& primed = *new std::set<const Nvrtc*>;
  const std::scoped_lock lock(mutex);
  if (!primed.insert(&api).second) return;
  constexpr std::array kSignals{SIGINT, SIGTERM, SIGXFSZ};
  std::array<struct sigaction, kSignals.size()> saved{};
  for (std::size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals[i], nullptr, &saved[i]);
  Program(api, "#error", {}).compile(std::array{std::string("--minimal")});
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    struct sigaction now {};
    ::sigaction(kSignals[i], nullptr, &now);
    // Another handler is one that the application has set in the meantime.
    if (now.sa_handler == saved[i].sa_handler) ::sigaction(kSignals[i], &saved[i], nullptr);
  }
}

// The number before `label` in ptxas's report.
std::uint32_t reported(std::string_view log, std::string_view label) {
  log = log.substr(0, log.find(label) == std::string_view::npos ? 0 : log.find(label));
  log.remove_prefix(log.find_last_not_of("0123456789") + 1);
  std::uint32_t value = 0;
  std::from_chars(log.data(), log.data() + log.size(), value);
  return value;
}

// A function with C++ linkage has another name.
bool lacks_kernel(const std::string& binary, const std::string& name) {
  if (binary.starts_with("\177ELF"))
    return binary.find(".nv.info." + name + '\0') == std::string::npos;
  return binary.starts_with("//") && binary.find(".entry " + name + '(') == std::string::npos;
}

cache::Entry compile_here(const Nvrtc& api, const Source& source) {
  prime(api);
  Program program(api, source.text.c_str(), source.headers);
  // The driver compiles PTX for any later card. Every NVRTC that lathe takes can write sm_90's.
  const bool as_ptx =
      source.architecture->cubins == Cubins::or_ptx && !api.supports(*source.architecture);
  std::vector<std::string> options = source.options;
  if (as_ptx) options.front() = "--gpu-architecture=compute_90";
  const nvrtcResult result = program.compile(options);
  const std::string log = program.log();
  if (result != NVRTC_SUCCESS) {
    fail(LATHE_ERROR_COMPILE, source.name, " did not compile for ", source.architecture->name, ": ",
         api.error_string(result), "\n", log);
  }
  std::string binary = as_ptx ? program.ptx() : program.cubin();
  if (lacks_kernel(binary, source.name)) {
    fail(LATHE_ERROR_COMPILE, "the source has no extern \"C\" __global__ function ", source.name);
  }
  // ptxas's notes before this may speak of registers too.
  const std::string usage = log.substr(std::min(log.find("Used "), log.size()));
  return {.key = source.key(),
          .compiler = api.version,
          .resources = {reported(usage, " registers"), reported(log, " bytes spill stores"),
                        reported(log, " bytes stack frame")},
          .target = source.architecture->name,
          .op = source.op,
          .name = source.name,
          .binary = std::move(binary)};
}

}  // namespace

cache::Entry compile(const Nvrtc& compiler, const Source& source) {
  // NVRTC recurses deeply, and the caller may be on a small stack.
  constexpr std::size_t kStackBytes = std::size_t{64} << 20;
  using Task = std::packaged_task<cache::Entry()>;
  // Held until the thread is gone, since NVRTC's thread-local destructors run as it exits.
  const ForkGuard guard;
  Task task([&] { return compile_here(compiler, source); });
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_t thread;
  const auto run = [](void* erased) -> void* {
    (*static_cast<Task*>(erased))();
    return nullptr;
  };
  const int error = pthread_create(&thread, &attributes, run, &task);
  pthread_attr_destroy(&attributes);
  if (error != 0) {
    fail(LATHE_ERROR_OUT_OF_MEMORY,
         "could not start the compiler's thread: ", std::generic_category().message(error));
  }
  pthread_join(thread, nullptr);
  return task.get_future().get();
}

}  // namespace lathe::jit
