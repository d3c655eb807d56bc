// What the emulated compiler gives in place of a cubin: this header, then a shared library.
#pragma once

#include <array>
#include <cstdint>

namespace lathe::emulator {

// The emulated NVRTC and driver both claim this CUDA version. No real driver takes cache entries
// from a compiler newer than itself, so the two kinds can share a folder.
constexpr int kCudaMajor = 1000;

struct ImageHeader {
  static constexpr std::array<char, 8> kMagic{'E', 'M', 'U', 'L', 'A', 'T', 'E', 'D'};

  std::array<char, 8> magic = kMagic;
  std::uint32_t architecture = 0;  // 90 for sm_90
  std::uint32_t is_ptx = 0;        // so that it runs on any later card
  std::uint32_t library_bytes = 0;
};

}  // namespace lathe::emulator
