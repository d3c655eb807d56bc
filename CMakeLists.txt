cmake_minimum_required(VERSION 3.22)

file(STRINGS include/lathe/core.h version_lines REGEX "^#define LATHE_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_numbers "${version_lines}")
list(JOIN version_numbers . version)
project(lathe VERSION ${version} LANGUAGES C CXX
  DESCRIPTION "GPU kernels for language models, compiled for the exact shape")

option(LATHE_WERROR "Treat compiler warnings as errors" OFF)
option(LATHE_TESTS "Build the tests, which need Catch2 and Boost.Context" OFF)
set(LATHE_SANITIZE "" CACHE STRING "address, which includes UBSan, or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
add_compile_options(-Wall -Wextra -Wpedantic $<$<BOOL:${LATHE_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12\\.")
  add_compile_options(-Wno-restrict)  # false alarms in std::string: GCC bug 105329
endif()

if(LATHE_SANITIZE)
  string(REPLACE address address,undefined sanitizers ${LATHE_SANITIZE})
  add_compile_options(-fsanitize=${sanitizers} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${sanitizers})
endif()

include(cmake/dependencies.cmake)

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/kernel_sources"
  kernel_sources/*.h kernel_sources/*.cuh)
function(lathe_embed namespace function folder)
  list(TRANSFORM ARGN PREPEND "${PROJECT_SOURCE_DIR}/${folder}/" OUTPUT_VARIABLE paths)
  add_custom_command(OUTPUT ${function}.cpp
    COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}/${folder}" "-DFILES=${ARGN}"
      -DNAMESPACE=${namespace} -DFUNCTION=${function} -DOUTPUT=${function}.cpp
      -P "${PROJECT_SOURCE_DIR}/cmake/embed_sources.cmake"
    DEPENDS ${paths} cmake/embed_sources.cmake VERBATIM)
endfunction()
lathe_embed(lathe::jit embedded_headers kernel_sources ${kernel_files})
lathe_embed(lathe::tools embedded_model_rules config models.json)
file(GLOB tuning_files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/config/tuning" config/tuning/*.json)
lathe_embed(lathe::tools embedded_tuning_files config/tuning ${tuning_files})

# Reading headers is most of a file's time, so the files of a folder compile as one.
function(lathe_compile_together target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(folder IN LISTS ARGN)
    file(GLOB sources ${folder}/*.cpp)
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Everything behind the C border. The tests link it too.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS base/*.cpp cache/*.cpp jit/*.cpp ops/*.cpp tools/*.cpp)
add_library(lathe_core STATIC ${core_sources}
  embedded_headers.cpp embedded_model_rules.cpp embedded_tuning_files.cpp)
file(GLOB op_folders LIST_DIRECTORIES true RELATIVE "${PROJECT_SOURCE_DIR}" ops/*)
lathe_compile_together(lathe_core base cache jit ${op_folders} tools/bench)
# These share the JSON library's templates, which take longer than their own code.
file(GLOB json_users tools/*.cpp tools/documents/*.cpp tools/bench/bench.cpp jit/user_template.cpp
  ops/core/problem.cpp)
set_source_files_properties(${json_users} PROPERTIES UNITY_GROUP tools)
# Each family's workloads have names of their own for their buffers.
file(GLOB workloads RELATIVE "${PROJECT_SOURCE_DIR}/tools/bench" tools/bench/*_workload.cpp)
foreach(workload IN LISTS workloads)
  string(REGEX MATCH "^[a-z]+" family ${workload})
  set_source_files_properties(tools/bench/${workload} PROPERTIES UNITY_GROUP ${family}_workloads)
endforeach()
target_include_directories(lathe_core PUBLIC . include kernel_sources)
target_link_libraries(lathe_core
  PUBLIC lathe_cuda_headers lathe_json Threads::Threads ${CMAKE_DL_LIBS} PRIVATE lathe_xxhash)
target_compile_definitions(lathe_core PUBLIC LATHE_VERSION_TEXT="${PROJECT_VERSION}")
# A wheel must not remember where it was built. Only this file then differs between the two builds.
set_source_files_properties(jit/nvrtc.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(LATHE_NVRTC_DIR AND NOT SKBUILD)
  set_source_files_properties(jit/nvrtc.cpp PROPERTIES
    COMPILE_DEFINITIONS LATHE_BUILD_NVRTC_DIR="${LATHE_NVRTC_DIR}")
endif()

file(GLOB api_sources CONFIGURE_DEPENDS api/*.cpp)
add_library(lathe SHARED ${api_sources})
add_library(lathe::lathe ALIAS lathe)
lathe_compile_together(lathe api)
set_source_files_properties(api/views.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(lathe PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(lathe PRIVATE lathe_core)
# nodelete: fork handlers and loaded kernels outlive a dlclose.
target_link_options(lathe PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/api/exports.map"
  LINKER:-z,nodelete LINKER:-z,defs)

# The Python package's `lathe` command is built from this too.
add_library(lathe_command_line STATIC cli/command_line.cpp cli/reports.cpp cli/syntax.cpp cli/verbs.cpp)
lathe_compile_together(lathe_command_line cli)
target_include_directories(lathe_command_line PUBLIC .)
target_link_libraries(lathe_command_line PUBLIC lathe PRIVATE lathe_json)

if(SKBUILD)
  add_subdirectory(python)
  return()
endif()

add_executable(lathe_cli cli/main.cpp)
set_target_properties(lathe_cli PROPERTIES OUTPUT_NAME lathe)
target_link_libraries(lathe_cli PRIVATE lathe_command_line)

set_target_properties(lathe PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
include(cmake/install.cmake)
add_subdirectory(examples)
if(LATHE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
