// Stands in for NVRTC: compiles a kernel with the host's compiler, against the emulator's ptx.cuh.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include "tests/emulator/image.h"
#include "tests/emulator/machine.h"
#include "tests/support/scratch.h"

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier): nvrtc.h names it
  std::string source;
  std::map<std::string, std::string> headers;
  std::string log;
  std::string image;
};

namespace {

using lathe::test::read_text;
using lathe::test::write_text;

constexpr std::array kArchitectures{80, 86, 87, 89, 90, 100, 110, 120, 130};

// The word before the last parenthesis that opens ahead of the kernel's body.
std::string kernel_name(const std::string& source) {
  const std::size_t kernel = source.find("__global__");
  if (kernel == std::string::npos) return "";
  const std::size_t end = source.rfind('(', source.find('{', kernel));
  const std::size_t start = source.find_last_of(" \n", end) + 1;
  return source.substr(start, end - start);
}

bool run(std::vector<std::string> command, const std::string& log) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  int status = posix_spawn(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return status == 0 && waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = lathe::emulator::kCudaMajor;
  *minor = 0;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  return result == NVRTC_SUCCESS ? "success" : "the host compiler failed";
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = kArchitectures.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* list) {
  std::copy(kArchitectures.begin(), kArchitectures.end(), list);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int count, const char* const* headers, const char* const* names) {
  *program = new _nvrtcProgram{source, {}, {}, {}};
  for (int i = 0; i < count; ++i) (*program)->headers[names[i]] = headers[i];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  const std::string name = kernel_name(program->source);
  if (name.empty()) return NVRTC_SUCCESS;
  lathe::emulator::ImageHeader header;
  std::string instructions;
  for (const std::string_view option : std::span(options, count)) {
    if (option.starts_with("--gpu-architecture=")) {
      header.architecture = std::stoi(std::string(option.substr(option.find('_') + 1)));
      header.is_ptx = option.find("compute_") != std::string_view::npos;
      instructions = "-DLATHE_ARCH=" + std::to_string(10 * header.architecture);
    }
    if (option.starts_with("-DLATHE_ARCH=")) instructions = option;
  }
  if (std::ranges::count(kArchitectures, header.architecture) == 0)
    return NVRTC_ERROR_INVALID_OPTION;

  const lathe::test::Scratch folder;
  program->headers.erase("common/ptx.cuh");
  const auto sources = std::filesystem::path(LATHE_SOURCE_DIR) / "kernel_sources";
  for (const auto& [path, text] : program->headers) {
    // Writing them all would take a tenth of a small kernel's time.
    if (read_text(sources / path) != text || text.empty()) write_text(folder / path, text);
  }
  write_text(folder / "kernel.cpp",
             "#include \"common/ptx.cuh\"\n" + program->source +
                 "\nextern \"C\" [[gnu::used, gnu::visibility(\"default\")]] const "
                 "lathe::emulator::Entry " +
                 lathe::emulator::kEntryName + " = lathe::emulator::entry_of<" + name + ">(\"" +
                 name + "\");\n");
  const bool compiled = run({LATHE_HOST_COMPILER,
                             "-std=c++20",
                             "-Og",
                             "-fwhole-program",
                             "-pipe",
                             "-w",
                             "-shared",
                             "-fPIC",
                             "-fvisibility=hidden",
                             "-fno-exceptions",
                             "-fno-strict-aliasing",
                             "-ffp-contract=off",
                             "-nostdlib",
                             "-D__CUDA_ARCH__=" + std::to_string(10 * header.architecture),
                             instructions,
                             "-I",
                             folder.path(),
                             "-I",
                             std::string(LATHE_SOURCE_DIR) + "/tests/emulator",
                             "-I",
                             sources,
                             folder / "kernel.cpp",
                             "-o",
                             folder / "kernel.so",
                             "-lm",
                             "-lc"},
                            folder / "log");
  program->log = read_text(folder / "log");
  if (!compiled) return NVRTC_ERROR_COMPILATION;
  const std::string library = read_text(folder / "kernel.so");
  header.library_bytes = library.size();
  program->image = std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + library;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, std::size_t* size) {
  *size = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  std::memcpy(log, program->log.c_str(), program->log.size() + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, std::size_t* size) {
  *size = program->image.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  program->image.copy(image, program->image.size());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, std::size_t* size) {
  return nvrtcGetCUBINSize(program, size);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* image) { return nvrtcGetCUBIN(program, image); }
