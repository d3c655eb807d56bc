# Script: writes OUTPUT, a C++ file that holds each of FILES (relative to ROOT) as a string.
set(entries "")
foreach(name IN LISTS FILES)
  file(READ "${ROOT}/${name}" text)
  string(APPEND entries "    {\"${name}\", R\"lathe_source(${text})lathe_source\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "// Generated from kernel_sources/.
#include \"jit/source.h\"

std::span<const lathe::jit::Header> lathe::jit::embedded_headers() {
  static constexpr Header kHeaders[] = {
${entries}  };
  return kHeaders;
}
")
