// NVRTC must leave no mark on the process that embeds lathe.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>

#include "base/error.h"
#include "jit/compiler.h"
#include "jit/user_template.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

using namespace lathe;
using namespace lathe::test;

namespace {

cache::Entry compile(
    const std::string& text = "extern \"C\" __global__ void k(int* p) { *p = 1; }") {
  const jit::Architecture& hopper = jit::architecture_named("sm_90");
  return jit::compile(jit::nvrtc(jit::kAnyDriver, hopper),
                      jit::make_source("test", "k", text, hopper));
}

std::string failure_of(const std::string& text) {
  try {
    compile(text);
    return "none";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

// Hidden, since it needs a process of its own.
TEST_CASE("the first compile keeps signal flags and the stack limit", "[.][first]") {
  constexpr int kFlags = SA_SIGINFO | SA_ONSTACK;
  struct sigaction mine {};
  mine.sa_flags = kFlags;
  mine.sa_sigaction = [](int, siginfo_t*, void*) {};
  for (const int signal : {SIGINT, SIGTERM, SIGXFSZ}) ::sigaction(signal, &mine, nullptr);
  rlimit before{};
  ::getrlimit(RLIMIT_STACK, &before);

  CHECK(failure_of("error") != "none");
  compile();
  compile();
  for (const int signal : {SIGINT, SIGTERM, SIGXFSZ}) {
    struct sigaction now {};
    ::sigaction(signal, nullptr, &now);
    CHECK(now.sa_sigaction == mine.sa_sigaction);
    CHECK((now.sa_flags & kFlags) == kFlags);
  }
  rlimit after{};
  ::getrlimit(RLIMIT_STACK, &after);
  CHECK(after.rlim_cur == before.rlim_cur);
  CHECK(read_text("/proc/self/maps").find("libcuda.so") == std::string::npos);
}

// Hidden likewise. The source keeps the parser busy, which is when NVRTC would have the signals.
TEST_CASE("the application's handlers are in place for most of the first compile", "[.][signals]") {
  const auto mine = +[](int) {};
  std::signal(SIGTERM, mine);
  std::string text = "extern \"C\" __global__ void k(int*) {}\n";
  for (int i = 0; i < 20000; ++i) text += concat("constexpr int x", i, " = 1;\n");
  jit::nvrtc(jit::kAnyDriver, jit::architecture_named("sm_90"));
  const auto used = [] {
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  // Memory tells how far the compile has come, whatever the machine's load.
  const long at_start = used();
  long last_without = at_start;
  auto compiling = std::async(std::launch::async, [&] { compile(text); });
  while (compiling.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    const long so_far = used();
    struct sigaction now {};
    ::sigaction(SIGTERM, nullptr, &now);
    if (now.sa_handler != mine) last_without = so_far;
  }
  compiling.get();
  CHECK(4 * (last_without - at_start) < used() - at_start);
}

TEST_CASE("a template cannot include a file from the disk", "[nvrtc]") {
  const Scratch folder;
  const std::string path = folder / "outside.h";
  write_text(path, "");
  const auto outcome = [](const std::string& start, std::vector<lathe_header> headers = {}) {
    const std::string text = start + "\nextern \"C\" __global__ void k(int*) {}";
    const jit::UserTemplate given(
        {sizeof(lathe_template), text.c_str(), "k", headers.data(), headers.size(), nullptr, 0});
    const jit::Architecture& hopper = jit::architecture_named("sm_90");
    try {
      return jit::compile(jit::nvrtc(jit::kAnyDriver, hopper), given.source(hopper)).name;
    } catch (const Error& error) {
      return std::string(error.what());
    }
  };
  const std::string quoted = concat("#include \"", path, "\"");
  for (const std::string& start : {quoted, concat("# include /* it */ <", path, ">"),
                                   concat("#define NAME \"", path, "\"\n#include NAME"),
                                   concat("#define TEXT(x) #x\n#include TEXT(", path, ")")}) {
    CHECK_CONTAINS(outcome(start), "files are not read");
  }
  CHECK_CONTAINS(outcome("#include <inner.h>", {{"inner.h", quoted.c_str()}}),
                 "files are not read");
  CHECK(outcome(quoted, {{path.c_str(), ""}}) == "k");
  CHECK(outcome(concat("#if 0\n", quoted, "\n#endif\n// <b>bold</b> f(/*x=*/1)")) == "k");
}

TEST_CASE("a compile error carries the compiler's log", "[nvrtc]") {
  CHECK_CONTAINS(failure_of("int f() { return missing_name; }"), "missing_name");
}

TEST_CASE("the working directory is no source of headers, and does not change the bytes",
          "[nvrtc]") {
  const Scratch folder;
  write_text(folder / "planted.h", "");
  const cache::Entry here = compile();
  const std::filesystem::path before = std::filesystem::current_path();
  std::filesystem::current_path(folder.path());
  CHECK_CONTAINS(failure_of("#include \"planted.h\""), "planted.h");
  CHECK(compile() == here);
  std::filesystem::current_path(before);
}

TEST_CASE("a thread with a small stack can compile", "[nvrtc]") {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, std::max<long>(64 << 10, PTHREAD_STACK_MIN));
  pthread_t thread;
  std::string binary;
  const auto run = [](void* result) -> void* {
    *static_cast<std::string*>(result) = compile().binary;
    return nullptr;
  };
  REQUIRE(pthread_create(&thread, &attributes, run, &binary) == 0);
  pthread_join(thread, nullptr);
  CHECK(binary == compile().binary);
}

TEST_CASE("a child forked during another thread's compile can compile", "[nvrtc]") {
  std::atomic<bool> done = false;
  [[maybe_unused]] const auto busy = std::async(std::launch::async, [&] {
    while (!done) compile();
  });
  for (int trial = 0; trial < 8; ++trial) {
    ::usleep(3000 * trial);
    const pid_t child = ::fork();
    if (child == 0) {
      std::signal(SIGALRM, SIG_DFL);
      ::alarm(600);  // only so that a hang ends
      ::_exit(compile().binary.empty() ? 1 : 0);
    }
    int status = -1;
    ::waitpid(child, &status, 0);
    CHECK(status == 0);
  }
  done = true;
}
