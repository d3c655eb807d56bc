# The library needs headers only: libcuda and libnvrtc are opened at run time.

# cuda.h and nvrtc.h come from a toolkit, or from NVIDIA's wheels, which scripts/setup.sh and pip
# put under a folder named nvidia.
file(GLOB wheel_roots "${PROJECT_SOURCE_DIR}/.venv/lib/python*/site-packages/nvidia/cu*")
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
  list(APPEND wheel_roots "${prefix}/nvidia/cu13")
endforeach()
set(cuda_roots ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda ${wheel_roots})
find_path(LATHE_CUDA_INCLUDE_DIR cudaTypedefs.h HINTS ${cuda_roots} PATH_SUFFIXES include)
find_path(LATHE_NVRTC_INCLUDE_DIR nvrtc.h HINTS ${cuda_roots} PATH_SUFFIXES include)
if(NOT LATHE_CUDA_INCLUDE_DIR OR NOT LATHE_NVRTC_INCLUDE_DIR)
  message(FATAL_ERROR "cuda.h or nvrtc.h is missing. Run scripts/setup.sh, or set CUDA_HOME.")
endif()
find_path(LATHE_NVRTC_DIR NAMES libnvrtc.so.13 libnvrtc.so.12
  HINTS "${LATHE_NVRTC_INCLUDE_DIR}/.." ${cuda_roots} PATH_SUFFIXES lib64 lib)

# A header-only library, from the system, or from `wheel_folder` of one of the build requirements
# that pyproject.toml pins.
function(lathe_find_headers target header package wheel_folder)
  set(found LATHE_${target}_INCLUDE_DIR)
  # pip's build environment is a new folder each time.
  if(NOT EXISTS "${${found}}/${header}")
    unset(${found} CACHE)
  endif()
  find_path(${found} ${header} PATH_SUFFIXES ${wheel_folder})
  if(NOT ${found})
    message(FATAL_ERROR "${header} is missing. Install ${package}, or your system's package for it.")
  endif()
  add_library(lathe_${target} INTERFACE)
  target_include_directories(lathe_${target} SYSTEM INTERFACE "${${found}}")
endfunction()

lathe_find_headers(json nlohmann/json.hpp nlohmann-json3-dev nlohmann_json/include)
lathe_find_headers(xxhash xxhash.h libxxhash-dev pyarrow/include/arrow/vendored/xxhash)

add_library(lathe_cuda_headers INTERFACE)
target_include_directories(lathe_cuda_headers SYSTEM INTERFACE
  "${LATHE_CUDA_INCLUDE_DIR}" "${LATHE_NVRTC_INCLUDE_DIR}")
find_package(Threads REQUIRED)
