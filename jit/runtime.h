// The kernel table: memory first, then the disk, then NVRTC.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <span>

#include "jit/binaries.h"
#include "jit/device.h"
#include "jit/kernel.h"

namespace lathe::jit {

class Runtime {
 public:
  explicit Runtime(Settings settings) : binaries_(std::move(settings)) {}

  Binaries& binaries() { return binaries_; }
  const Binaries& binaries() const { return binaries_; }

  // A hit takes no lock and allocates nothing. Threads that miss together compile once.
  // The device's context must be current, here and in launch.
  CUkernel load(const Kernel& kernel, const Device& device);

  // Loads all kernels before it launches the first, so that a miss leaves the outputs alone.
  // `params` holds one pointer for each launch.
  void launch(std::span<const Launch> launches, const void* const* params, const Device& device,
              CUstream stream);

  static constexpr std::size_t kMaxLaunches = 4;

 private:
  struct Slot {
    Slot(const Kernel& wanted, int ordinal, Slot* older)
        : kernel(wanted), device(ordinal), next(older) {}

    const Kernel kernel;
    const int device;
    Slot* const next;
    std::atomic<CUkernel> handle = nullptr;
  };

  // One cubin, which every device of its architecture shares.
  struct Build {
    std::mutex mutex;
    std::optional<cache::Entry> entry;
  };

  static constexpr int kBucketBits = 10;

  static Slot* find(const std::atomic<Slot*>& bucket, const Kernel& kernel, int device);
  CUkernel load_missing(std::atomic<Slot*>& bucket, const Kernel& kernel, const Device& device);

  Binaries binaries_;
  std::array<std::atomic<Slot*>, 1 << kBucketBits> buckets_{};
  std::mutex inserting_;
  std::deque<Slot> slots_;
  std::map<std::string, Build> builds_;
};

}  // namespace lathe::jit
