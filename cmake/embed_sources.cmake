# Script: writes OUTPUT, a C++ file whose FUNCTION gives each of FILES (relative to ROOT) as a string.
set(entries "")
foreach(name IN LISTS FILES)
  file(READ "${ROOT}/${name}" text)
  string(APPEND entries "    {\"${name}\", R\"lathe_source(${text})lathe_source\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "// Generated.
#include \"jit/source.h\"

namespace ${NAMESPACE} {
std::span<const lathe::jit::Header> ${FUNCTION}() {
  static constexpr lathe::jit::Header kFiles[] = {
${entries}  };
  return kFiles;
}
}
")
