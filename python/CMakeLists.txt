find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)
lathe_find_headers(dlpack dlpack/dlpack.h libdlpack-dev tvm_ffi/3rdparty/dlpack/include)

Python_add_library(_native MODULE USE_SABI 3.10 WITH_SOABI
  binding/arguments.cpp binding/array_type.cpp binding/arrays.cpp binding/eager.cpp
  binding/kernel.cpp binding/module.cpp binding/op_table.cpp binding/ops.cpp binding/tools.cpp)
lathe_compile_together(_native binding)
target_link_libraries(_native PRIVATE lathe_command_line lathe_dlpack lathe_json)
target_link_options(_native PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/binding/exports.map")
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS _native lathe LIBRARY DESTINATION lathe)
install(DIRECTORY ../include DESTINATION lathe)
