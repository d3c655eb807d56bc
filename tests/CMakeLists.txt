find_package(Catch2 REQUIRED)
find_package(Boost REQUIRED CONFIG COMPONENTS context)

# Stands in for both libcuda and libnvrtc.
file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(lathe_emulator MODULE ${emulator_sources})
lathe_compile_together(lathe_emulator emulator)
target_include_directories(lathe_emulator PRIVATE .. ../include ../kernel_sources)
target_compile_definitions(lathe_emulator PRIVATE
  LATHE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" LATHE_HOST_COMPILER="${CMAKE_CXX_COMPILER}")
target_link_libraries(lathe_emulator PRIVATE lathe_cuda_headers Boost::context ${CMAKE_DL_LIBS})

# The sanitizers cannot follow its fibers, so their builds use that of a plain one.
set(LATHE_EMULATOR "$<TARGET_FILE:lathe_emulator>" CACHE STRING "The emulator that the tests load")

# The tests' own code gains little from the optimiser, and builds in half the time with less of it.
if(NOT LATHE_SANITIZE)
  add_compile_options(-O1)
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(lathe_test_support STATIC ${support_sources})
lathe_compile_together(lathe_test_support support)
set_source_files_properties(support/catch_runner.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O0)
target_link_libraries(lathe_test_support PUBLIC lathe lathe_core Catch2::Catch2)
target_compile_definitions(lathe_test_support PUBLIC
  LATHE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" LATHE_EMULATOR_PATH="${LATHE_EMULATOR}")
if(NOT LATHE_SANITIZE)
  add_dependencies(lathe_test_support lathe_emulator)
endif()

foreach(suite host device serving)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  add_executable(${suite}_tests ${sources})
  target_link_libraries(${suite}_tests PRIVATE lathe_test_support)
  lathe_compile_together(${suite}_tests ${suite})
endforeach()
target_sources(serving_tests PRIVATE device/main.cpp)

add_executable(host_cost ../bench/host_cost.cpp serving/samples.cpp)
target_link_libraries(host_cost PRIVATE lathe_test_support)

# Every run starts from an empty cache: the emulator's own sources are in no key.
set(cache "${CMAKE_CURRENT_BINARY_DIR}/cache")
add_test(NAME empty_cache COMMAND "${CMAKE_COMMAND}" -E rm -rf "${cache}")
set_tests_properties(empty_cache PROPERTIES FIXTURES_SETUP cache)

function(lathe_test name label device)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS ${label} FIXTURES_REQUIRED cache SKIP_RETURN_CODE 77
    ENVIRONMENT "LATHE_CACHE_DIR=${cache};LATHE_TEST_DEVICE=${device}")
endfunction()

lathe_test(host host none host_tests "~[.]~[cubins]")
lathe_test(host_first_compile host none host_tests [first])
lathe_test(host_signals host none host_tests [signals])
lathe_test(host_cubins host none host_tests [cubins])

function(lathe_nvrtc_test name release tag)
  file(GLOB library "${PROJECT_SOURCE_DIR}/.venv/others/nvrtc-${release}/nvidia/*/lib/libnvrtc.so.*")
  lathe_test(${name} host "none;LATHE_NVRTC_LIBRARY=${library}" host_tests ${tag})
  if(NOT library)
    set_tests_properties(${name} PROPERTIES DISABLED ON)
  endif()
endfunction()
foreach(release 12.4 12.9 13)
  lathe_nvrtc_test(host_nvrtc_${release} ${release} [every_template])
endforeach()
lathe_nvrtc_test(host_nvrtc_choice 12.4 [nvrtc_choice])

foreach(label emulated gpu)
  string(REPLACE emulated emulator device ${label})
  lathe_test(${label}_forward ${label} ${device} device_tests [forward])
  lathe_test(${label}_backward ${label} ${device} device_tests [backward])
  lathe_test(${label}_decode ${label} ${device} device_tests "[decode],[conv]")
  lathe_test(${label}_prefill ${label} ${device} device_tests [prefill])
  lathe_test(${label}_mhc ${label} ${device} device_tests [mhc])
  lathe_test(${label}_quant ${label} ${device} device_tests [quant])
  lathe_test(${label}_beam ${label} ${device} device_tests [beam])
  lathe_test(${label}_serving ${label} ${device} serving_tests)
  lathe_test(${label}_rest ${label} ${device} device_tests
    "~[forward]~[backward]~[decode]~[conv]~[prefill]~[mhc]~[quant]~[beam]")
endforeach()
lathe_test(emulated_sm80 emulated "emulator;LATHE_EMULATED_GPUS=80:16" device_tests
  "prefill: sizes*,prefill: long*,prefill: odd data gives*,decode: every way*,conv: every way*,mhc: each op*,mhc: streams*,quant: every 16*,quant: mHC*")
lathe_test(emulated_small_card emulated "emulator;LATHE_EMULATED_GPUS=90:14" device_tests
  "runtime: one cache serves*,mhc: one cache serves*")
lathe_test(emulated_allocations emulated emulator host_cost)
