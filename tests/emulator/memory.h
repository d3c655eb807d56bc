// The emulated GPUs' memory.
#pragma once

#include <cstddef>
#include <map>
#include <memory>

namespace lathe::emulator {

// Starts as NaN in every format, at a multiple of 16 bytes, and ends within 15 of a guard page.
class GuardedBuffer {
 public:
  explicit GuardedBuffer(std::size_t bytes);
  GuardedBuffer(const GuardedBuffer&) = delete;
  GuardedBuffer& operator=(const GuardedBuffer&) = delete;
  ~GuardedBuffer();

  char* data() const { return data_; }
  void poison() const;

 private:
  std::size_t bytes_;
  std::size_t mapped_bytes_;
  char* mapping_;
  char* data_;
};

class Memory {
 public:
  static constexpr int kNoDevice = -1;

  char* allocate(std::size_t bytes, int device);
  void adopt(char* start, std::size_t bytes, int device);
  bool release(const void* start);

  // The device whose one allocation holds all these bytes.
  int device_of(const void* address, std::size_t bytes) const;

 private:
  struct Allocation {
    std::size_t bytes;
    int device;
    std::unique_ptr<GuardedBuffer> buffer;
  };

  std::map<const char*, Allocation> allocations_;
};

}  // namespace lathe::emulator
