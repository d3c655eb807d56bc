// A disk that fails, and writers that die or stall. The C library's file calls are replaced here.
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdarg>
#include <random>
#include <set>

#include "jit/binaries.h"
#include "jit/nvrtc.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

using namespace lathe;
using namespace lathe::test;

namespace {

// Of this thread alone, so the compiler's is spared.
thread_local int calls_to_fault = -1;
thread_local int fault = 0;
thread_local const char* faulted = nullptr;

bool fails(const char* name) {
  if (calls_to_fault < 0 || calls_to_fault-- > 0) return false;
  faulted = name;
  errno = fault;
  return true;
}

const jit::Source& small_source() {
  static const jit::Source source =
      jit::make_source("test", "small", "extern \"C\" __global__ void small(int* p) { *p = 1; }",
                       jit::architecture_named("sm_90"));
  return source;
}

jit::Settings settings_in(const std::string& folder) {
  return {cache::Store(folder, false), true, LATHE_LOG_OFF, nullptr, nullptr, 1 << 20};
}

std::string served(jit::Binaries& binaries) {
  std::string binary;
  const auto take = [&](const cache::Entry& entry) { binary = entry.binary; };
  if (!binaries.serve_cached(small_source(), jit::kAnyDriver, take))
    take(binaries.compile_to_serve(small_source(), jit::kAnyDriver));
  return binary;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses, readability-inconsistent-declaration-parameter-name)
#define LATHE_NEXT(name) reinterpret_cast<decltype(&name)>(::dlsym(RTLD_NEXT, #name))
#pragma GCC visibility push(default)
extern "C" {

int open(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const mode_t mode =
      (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;  // NOLINT(clang-analyzer-valist*)
  va_end(rest);
  return fails("open") ? -1 : LATHE_NEXT(open)(path, flags, mode);
}

ssize_t read(int file, void* bytes, size_t count) {
  return fails("read") ? -1 : LATHE_NEXT(read)(file, bytes, count);
}

ssize_t write(int file, const void* bytes, size_t count) {
  return fails("write") ? -1 : LATHE_NEXT(write)(file, bytes, count);
}

int close(int file) {
  const int result = LATHE_NEXT(close)(file);
  return fails("close") ? -1 : result;
}

int rename(const char* from, const char* to) noexcept {
  return fails("rename") ? -1 : LATHE_NEXT(rename)(from, to);
}

int mkdir(const char* path, mode_t mode) noexcept {
  return fails("mkdir") ? -1 : LATHE_NEXT(mkdir)(path, mode);
}

int stat(const char* path, struct stat* status) noexcept {
  return fails("stat") ? -1 : LATHE_NEXT(stat)(path, status);
}

int lstat(const char* path, struct stat* status) noexcept {
  return fails("stat") ? -1 : LATHE_NEXT(lstat)(path, status);
}

dirent* readdir(DIR* folder) { return fails("readdir") ? nullptr : LATHE_NEXT(readdir)(folder); }
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-macro-parentheses, readability-inconsistent-declaration-parameter-name)

TEST_CASE("each file call fails in turn, and the kernel is still served", "[cache]") {
  const Scratch first;
  jit::Binaries sound(settings_in(first / "cache"));
  const std::string expected = served(sound);
  std::set<std::string> names;
  for (const int error : {ENOENT, EBUSY, ESTALE, EIO, ENOSPC}) {
    for (const bool warm : {false, true}) {
      for (int call = 0;; ++call) {
        const Scratch folder;
        if (warm)
          std::filesystem::copy(first / "cache", folder / "cache",
                                std::filesystem::copy_options::recursive);
        jit::Binaries binaries(settings_in(folder / "cache"));
        faulted = nullptr;
        fault = error;
        calls_to_fault = call;
        const std::string binary = served(binaries);
        calls_to_fault = -1;
        if (faulted == nullptr) break;
        names.insert(faulted);
        CAPTURE(error, warm, call, faulted);
        const bool same = binary == expected;
        REQUIRE(same);
        // It leaves the whole entry, or nothing.
        for (const auto& file : std::filesystem::recursive_directory_iterator(folder.path()))
          REQUIRE((!file.is_regular_file() || cache::decode(read_text(file)).has_value()));
      }
    }
  }
  for (const char* name : {"open", "read", "write", "close", "rename", "mkdir", "readdir"})
    CHECK(names.contains(name));
}

TEST_CASE("a writer that is killed or stopped at any moment holds no one up", "[cache]") {
  const Scratch folder;
  jit::Binaries first(settings_in(folder / "first"));
  const cache::Entry entry = first.bake(small_source(), jit::kAnyDriver).entry;
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    const jit::Settings settings = settings_in(folder / std::to_string(round));
    const pid_t writer = ::fork();
    REQUIRE(writer >= 0);
    if (writer == 0) {
      for (;;) cache::Store(folder / std::to_string(round), false).write(entry);
    }
    ::usleep(random() % 3000);
    ::kill(writer, round % 2 == 0 ? SIGKILL : SIGSTOP);
    ::waitpid(writer, nullptr, WUNTRACED);
    jit::Binaries binaries(settings);
    const bool same = served(binaries) == entry.binary && served(binaries) == entry.binary;
    if (round % 2 != 0) {
      ::kill(writer, SIGKILL);
      ::waitpid(writer, nullptr, 0);
    }
    CHECK(same);
    CHECK(binaries.counters().cache_errors == 0);
    CHECK(binaries.counters().disk_hits >= 1);
  }
}

TEST_CASE("an entry that is cut short, flipped, zero-filled or swapped is a miss, and is mended",
          "[cache]") {
  const Scratch folder;
  jit::Binaries binaries(settings_in(folder.path()));
  cache::Entry entry = binaries.bake(small_source(), jit::kAnyDriver).entry;
  const std::filesystem::path path =
      cache::Store(folder.path(), false).path_of(entry.key, entry.compiler);
  const std::string whole = read_text(path);
  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  entry.key = cache::hash("another");
  std::uint64_t errors = 0;
  for (const std::string& damaged : {whole.substr(0, 100), std::string(), flipped,
                                     std::string(whole.size(), '\0'), cache::encode(entry)}) {
    write_text(path, damaged);
    const bool mended = served(binaries) == entry.binary && read_text(path) == whole;
    CHECK(mended);
    CHECK(binaries.counters().cache_errors == ++errors);
  }
}
