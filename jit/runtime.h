// The kernel table: memory first, then the disk, then NVRTC.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "jit/binaries.h"
#include "jit/kernel.h"
#include "jit/loader.h"

namespace lathe::jit {

class Runtime {
 public:
  explicit Runtime(Settings settings);

  // No other Runtime of the process has it.
  std::uint64_t id() const { return id_; }
  Binaries& binaries() { return binaries_; }
  const Binaries& binaries() const { return binaries_; }

  // A hit takes no lock and allocates nothing. Threads that miss together compile once.
  // An op readies all its launches before the first, so that a miss leaves its outputs alone.
  ReadyLaunch ready(const Launch& launch, const DeviceScope& scope);

  // For launches that an op has kept from an earlier call.
  void count_hits(std::size_t count) { binaries_.counters().memory_hits.fetch_add(count, std::memory_order_relaxed); }

 private:
  struct Slot {
    Slot(const Kernel& wanted, unsigned long long context, Slot* older)
        : kernel(wanted), context_id(context), next(older) {}

    const Kernel kernel;
    const unsigned long long context_id;
    Slot* const next;
    std::atomic<CUfunction> handle = nullptr;
    std::atomic<unsigned> resident_clusters = 0;  // until a persistent launch asks
  };

  // One cubin, which every CUDA context of its architecture shares.
  struct Build {
    std::mutex mutex;
    std::optional<cache::Entry> entry;
  };

  static constexpr int kBucketBits = 10;

  static Slot* find(const std::atomic<Slot*>& bucket, const Kernel& kernel,
                    const DeviceScope& scope);
  Slot* load_missing(std::atomic<Slot*>& bucket, const Kernel& kernel,
                          const DeviceScope& scope);

  std::uint64_t id_;
  Binaries binaries_;
  std::array<std::atomic<Slot*>, 1 << kBucketBits> buckets_{};
  std::mutex inserting_;
  std::deque<Slot> slots_;
  std::map<std::string, Build> builds_;
};

}  // namespace lathe::jit
