// What tests may ask of the emulator. It exports these as C functions; look them up with dlsym.
#pragma once

#include <cstddef>

#define LATHE_EMULATOR_API extern "C" __attribute__((visibility("default")))

// Nonzero: blocks, warps and lanes run from the last to the first.
LATHE_EMULATOR_API void lathe_emulator_set_reverse(int reverse);

// Nonzero: launches are checked but not run, and allocate nothing.
LATHE_EMULATOR_API void lathe_emulator_set_dry(int dry);

// How often the driver function of this name was called. An empty name counts them all.
LATHE_EMULATOR_API long lathe_emulator_calls(const char* function);

// The dynamic shared memory of the last launch.
LATHE_EMULATOR_API unsigned lathe_emulator_last_shared_bytes();

// Lets kernels on GPU 0 use memory that the driver did not allocate, such as a CPU array's.
LATHE_EMULATOR_API void lathe_emulator_adopt(void* memory, std::size_t bytes);
