#include "jit/runtime.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "base/parallel.h"
#include "jit/spread.h"

namespace lathe::jit {
namespace {

std::atomic<std::uint64_t> last_id = 0;

std::uint64_t hash_of(const Kernel& kernel) {
  std::uint64_t mixed = reinterpret_cast<std::uintptr_t>(kernel.source);
  for (const std::uint64_t word : kernel.config.words()) mixed = std::rotl(mixed, 7) + word;
  return mixed * 0x9e3779b97f4a7c15U;
}

}  // namespace

Runtime::Runtime(Settings settings) : id_(++last_id), binaries_(std::move(settings)) {}

Runtime::Slot* Runtime::find(const std::atomic<Slot*>& bucket, const Kernel& kernel,
                             const DeviceScope& scope) {
  Slot* slot = bucket.load(std::memory_order_acquire);
  while (slot != nullptr && (slot->context_id != scope.context().id || slot->kernel != kernel)) {
    slot = slot->next;
  }
  return slot;
}

std::atomic<Runtime::Slot*>& Runtime::bucket_of(const Kernel& kernel) {
  return buckets_[hash_of(kernel) >> (64 - kBucketBits)];
}

ReadyLaunch Runtime::ready(const Launch& launch, const DeviceScope& scope) {
  const Kernel& kernel = launch.kernel;
  std::atomic<Slot*>& bucket = bucket_of(kernel);
  Slot* slot = find(bucket, kernel, scope);
  if (slot == nullptr) {
    slot = load_missing(bucket, kernel, scope);
  } else {
    count_hits(1);
  }
  const Device& device = scope.device();
  unsigned blocks = launch.blocks;
  // If no cluster fits, the launch will say why.
  if (launch.persistent)
    blocks = std::min(blocks, std::max(resident_clusters(*slot, device), 1U) * kernel.cluster);
  const unsigned spreading = spreading_bytes(device.target(), blocks, slot->resident_blocks);
  return ReadyLaunch(slot->handle, device, blocks, kernel.threads, kernel.cluster,
                     std::max<unsigned>(kernel.shared_bytes, spreading), launch.params_offset);
}

void Runtime::compile_together(std::span<const Launch> launches, const DeviceScope& scope) {
  const auto is_missing = [&](const Launch& launch) {
    return find(bucket_of(launch.kernel), launch.kernel, scope) == nullptr;
  };
  if (launches.size() < 2 || std::ranges::count_if(launches, is_missing) < 2) return;
  const int driver_major = driver().major();
  std::vector<Source> sources;
  // From the end, since the last kernels tend to be the largest.
  for (const Launch& launch : launches | std::views::reverse) {
    if (!is_missing(launch)) continue;
    Source source = render(launch.kernel, *scope.device().target().architecture);
    if (binaries_.needs_compiling(source, driver_major)) sources.push_back(std::move(source));
  }
  // The helpers leave the driver alone, since they have no CUDA context.
  run_in_parallel(sources.size(), usable_cores(), [&](std::size_t i) {
    Build& build = build_of(sources[i]);
    const std::scoped_lock lock(build.mutex);
    if (build.entry) return;
    build.entry = binaries_.compile_to_serve(sources[i], driver_major);
    build.awaits_first_load = true;
  });
}

Runtime::Build& Runtime::build_of(const Source& source) {
  const std::string key = source.key().hex();
  const std::scoped_lock lock(inserting_);
  return builds_[key];
}

Runtime::Slot& Runtime::slot_of(const Kernel& kernel, const DeviceScope& scope) {
  std::atomic<Slot*>& bucket = bucket_of(kernel);
  Slot* slot = find(bucket, kernel, scope);
  return *(slot != nullptr ? slot : load_missing(bucket, kernel, scope));
}

unsigned Runtime::resident_clusters(const Kernel& kernel, const DeviceScope& scope) {
  return resident_clusters(slot_of(kernel, scope), scope.device());
}

unsigned Runtime::resident_clusters(Slot& slot, const Device& device) {
  if (slot.resident_clusters < 0) {
    const Kernel& kernel = slot.kernel;
    ReadyLaunch one(slot.handle, device, kernel.cluster, kernel.threads, kernel.cluster,
                    kernel.shared_bytes);
    slot.resident_clusters = static_cast<int>(one.resident_clusters());
  }
  return slot.resident_clusters;
}

Runtime::Slot* Runtime::load_missing(std::atomic<Slot*>& bucket, const Kernel& kernel,
                                     const DeviceScope& scope) {
  const Device& device = scope.device();
  const Architecture& architecture = *device.target().architecture;
  // Larger clusters cannot use every SM, so an even share would leave some of them waiting.
  const bool spread =
      kernel.source->spread && architecture.has_dependent_launch() && kernel.cluster <= 2;
  CUfunction handle = load(
      render(kernel, architecture), device, kernel.cluster,
      std::max<unsigned>(kernel.shared_bytes, spread ? most_spreading_bytes(architecture) : 0));
  const unsigned resident =
      spread ? resident_blocks(handle, kernel.threads, kernel.shared_bytes) : 0;
  const std::scoped_lock lock(inserting_);
  Slot* slot = find(bucket, kernel, scope);
  if (slot != nullptr) return slot;
  slot = &slots_.emplace_back(kernel, scope.context().id, handle, resident, bucket.load());
  bucket.store(slot, std::memory_order_release);
  return slot;
}

CUfunction Runtime::load(const Source& source, const Device& device, unsigned cluster,
                         unsigned shared_bytes) {
  Build& build = build_of(source);
  CUfunction handle = nullptr;
  const auto load_entry = [&](const cache::Entry& entry) {
    handle = load_kernel(entry, device, cluster, shared_bytes);
    if (!build.entry) build.entry = entry;
  };
  const std::scoped_lock lock(build.mutex);
  if (!build.entry) {
    binaries_.serve(source, driver().major(), load_entry);
  } else {
    load_entry(*build.entry);
    if (!std::exchange(build.awaits_first_load, false)) count_hits(1);
  }
  return handle;
}

bool Runtime::is_first_mention(const std::string& text) {
  const std::scoped_lock lock(inserting_);
  return mentioned_.insert(text).second;
}

}  // namespace lathe::jit
