// The kernel table: memory first, then the disk, then NVRTC.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "jit/binaries.h"
#include "jit/kernel.h"
#include "jit/loader.h"

namespace lathe::jit {

class Runtime {
 public:
  explicit Runtime(Settings settings);

  // It is told the manifest entry of each problem, and the list that the entry belongs in.
  using Recorder = void (*)(Runtime& runtime, const char* list, const std::string& entry);

  // Not thread-safe: call it before the runtime serves anything.
  void set_recorder(Recorder recorder) { recorder_ = recorder; }
  Recorder recorder() const { return recorder_; }

  // True only the first time that it is given this text.
  bool is_first_mention(const std::string& text);

  // No other Runtime of the process has it.
  std::uint64_t id() const { return id_; }
  Binaries& binaries() { return binaries_; }
  const Binaries& binaries() const { return binaries_; }

  // Brings a call's kernels into the table, and compiles side by side those that no cache has.
  // A hit takes no lock and allocates nothing. Threads that miss together compile once.
  void load(std::span<const Launch> launches, const DeviceScope& scope);
  void load(const Kernel& kernel, const DeviceScope& scope);

  // Loads the kernel if the table lacks it, and counts no hit.
  ReadyLaunch ready(const Launch& launch, const DeviceScope& scope);

  // How many of its clusters the GPU can run at once. Only the driver knows how the SMs are
  // grouped.
  unsigned resident_clusters(const Kernel& kernel, const DeviceScope& scope);

  // For a kernel outside the table. Threads that miss together compile once.
  CUfunction load(const Source& source, const Device& device, unsigned cluster,
                  unsigned shared_bytes);

  // For launches that an op has kept from an earlier call.
  void count_hits(std::size_t count) {
    binaries_.counters().memory_hits.fetch_add(count, std::memory_order_relaxed);
  }

 private:
  struct Slot {
    Slot(const Kernel& wanted, unsigned long long context, CUfunction loaded, unsigned resident,
         Slot* older)
        : kernel(wanted),
          context_id(context),
          handle(loaded),
          resident_blocks(resident),
          next(older) {}

    const Kernel kernel;
    const unsigned long long context_id;
    CUfunction handle;
    const unsigned resident_blocks;  // zero unless its grids are spread
    Slot* const next;
    std::atomic<int> resident_clusters = -1;  // until someone asks
  };

  // One cubin, which every CUDA context of its architecture shares.
  struct Build {
    std::mutex mutex;
    std::optional<cache::Entry> entry;
    bool awaits_first_load = false;  // which has been counted as a compile, and so is no hit
  };

  static constexpr int kBucketBits = 10;

  static unsigned resident_clusters(Slot& slot, const Device& device);
  std::atomic<Slot*>& bucket_of(const Kernel& kernel);
  Slot* find(const Kernel& kernel, const DeviceScope& scope);
  Slot& slot_of(const Kernel& kernel, const DeviceScope& scope);
  Build& build_of(const Source& source);
  void compile(const Source& source, int driver_major);
  // These two give false or null for a source that has yet to be compiled.
  bool insert_if_built(const Kernel& kernel, const Source& source, const DeviceScope& scope);
  CUfunction load_if_built(const Source& source, const Device& device, unsigned cluster,
                           unsigned shared_bytes);

  std::uint64_t id_;
  Binaries binaries_;
  std::array<std::atomic<Slot*>, 1 << kBucketBits> buckets_{};
  std::mutex inserting_;
  std::deque<Slot> slots_;
  std::map<std::string, Build> builds_;
  std::set<std::string> mentioned_;
  Recorder recorder_ = nullptr;
};

}  // namespace lathe::jit
