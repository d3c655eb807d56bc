#include "jit/runtime.h"

#include <algorithm>
#include <bit>
#include <vector>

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

std::atomic<Runtime::Slot*>& Runtime::bucket_of(const Kernel& kernel) {
  return buckets_[hash_of(kernel) >> (64 - kBucketBits)];
}

Runtime::Slot* Runtime::find(const Kernel& kernel, const DeviceScope& scope) {
  Slot* slot = bucket_of(kernel).load(std::memory_order_acquire);
  while (slot != nullptr && (slot->context_id != scope.context().id || slot->kernel != kernel)) {
    slot = slot->next;
  }
  return slot;
}

Runtime::Slot& Runtime::slot_of(const Kernel& kernel, const DeviceScope& scope) {
  if (Slot* slot = find(kernel, scope)) return *slot;
  load(kernel, scope);
  return *find(kernel, scope);
}

ReadyLaunch Runtime::ready(const Launch& launch, const DeviceScope& scope) {
  const Kernel& kernel = launch.kernel;
  Slot& slot = slot_of(kernel, scope);
  const Device& device = scope.device();
  unsigned blocks = launch.blocks;
  // If no cluster fits, the launch will say why.
  if (launch.persistent)
    blocks = std::min(blocks, std::max(resident_clusters(slot, device), 1U) * kernel.cluster);
  const unsigned spreading = spreading_bytes(device.target(), blocks, slot.resident_blocks);
  return ReadyLaunch(slot.handle, device, blocks, kernel.threads, kernel.cluster,
                     std::max<unsigned>(kernel.shared_bytes, spreading), launch.params_offset);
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

void Runtime::load(std::span<const Launch> launches, const DeviceScope& scope) {
  std::vector<std::pair<Kernel, Source>> unbuilt;
  for (const Launch& launch : launches) {
    if (find(launch.kernel, scope) != nullptr) {
      count_hits(1);
      continue;
    }
    Source source = render(launch.kernel, *scope.device().target().architecture);
    if (!insert_if_built(launch.kernel, source, scope))
      unbuilt.emplace_back(launch.kernel, std::move(source));
  }
  if (unbuilt.empty()) return;
  // The last kernels tend to be the largest, so they start first.
  std::ranges::reverse(unbuilt);
  // The helpers leave the driver alone, since they have no CUDA context.
  const int driver_major = driver().major();
  run_in_parallel(unbuilt.size(), usable_cores(),
                  [&](std::size_t i) { compile(unbuilt[i].second, driver_major); });
  for (const auto& [kernel, source] : unbuilt) insert_if_built(kernel, source, scope);
}

void Runtime::load(const Kernel& kernel, const DeviceScope& scope) {
  load(std::array{Launch{kernel}}, scope);
}

CUfunction Runtime::load(const Source& source, const Device& device, unsigned cluster,
                         unsigned shared_bytes) {
  if (CUfunction handle = load_if_built(source, device, cluster, shared_bytes)) return handle;
  compile(source, driver().major());
  return load_if_built(source, device, cluster, shared_bytes);
}

Runtime::Build& Runtime::build_of(const Source& source) {
  const std::string key = source.key().hex();
  const std::scoped_lock lock(inserting_);
  return builds_[key];
}

void Runtime::compile(const Source& source, int driver_major) {
  Build& build = build_of(source);
  const std::scoped_lock lock(build.mutex);
  if (build.entry) return;
  build.entry = binaries_.compile_to_serve(source, driver_major);
  build.awaits_first_load = true;
}

bool Runtime::insert_if_built(const Kernel& kernel, const Source& source,
                              const DeviceScope& scope) {
  const Architecture& architecture = *source.architecture;
  // Larger clusters cannot use every SM, so an even share would leave some of them waiting.
  const bool spread =
      kernel.source->spread && architecture.has_dependent_launch() && kernel.cluster <= 2;
  CUfunction handle = load_if_built(
      source, scope.device(), kernel.cluster,
      std::max<unsigned>(kernel.shared_bytes, spread ? most_spreading_bytes(architecture) : 0));
  if (handle == nullptr) return false;
  const unsigned resident =
      spread ? resident_blocks(handle, kernel.threads, kernel.shared_bytes) : 0;
  const std::scoped_lock lock(inserting_);
  if (find(kernel, scope) == nullptr) {
    std::atomic<Slot*>& bucket = bucket_of(kernel);
    Slot& slot = slots_.emplace_back(kernel, scope.context().id, handle, resident, bucket.load());
    bucket.store(&slot, std::memory_order_release);
  }
  return true;
}

CUfunction Runtime::load_if_built(const Source& source, const Device& device, unsigned cluster,
                                  unsigned shared_bytes) {
  Build& build = build_of(source);
  CUfunction handle = nullptr;
  const auto load_entry = [&](const cache::Entry& entry) {
    handle = load_kernel(entry, device, cluster, shared_bytes);
    if (!build.entry) build.entry = entry;
  };
  const std::scoped_lock lock(build.mutex);
  if (!build.entry)
    return binaries_.serve_cached(source, driver().major(), load_entry) ? handle : nullptr;
  load_entry(*build.entry);
  if (!std::exchange(build.awaits_first_load, false)) count_hits(1);
  return handle;
}

bool Runtime::is_first_mention(const std::string& text) {
  const std::scoped_lock lock(inserting_);
  return mentioned_.insert(text).second;
}

}  // namespace lathe::jit
