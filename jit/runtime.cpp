#include "jit/runtime.h"

#include <bit>

#include "jit/loader.h"

namespace lathe::jit {
namespace {

std::uint64_t hash_of(const Kernel& kernel) {
  std::uint64_t mixed = reinterpret_cast<std::uintptr_t>(kernel.source);
  for (const std::uint64_t word : kernel.config_bytes) mixed = std::rotl(mixed, 7) + word;
  return mixed * 0x9e3779b97f4a7c15U;
}

}  // namespace

Runtime::Slot* Runtime::find(const std::atomic<Slot*>& bucket, const Kernel& kernel, int device) {
  Slot* slot = bucket.load(std::memory_order_acquire);
  while (slot != nullptr && (slot->device != device || slot->kernel != kernel)) slot = slot->next;
  return slot;
}

CUkernel Runtime::load(const Kernel& kernel, const Device& device) {
  std::atomic<Slot*>& bucket = buckets_[hash_of(kernel) >> (64 - kBucketBits)];
  const Slot* slot = find(bucket, kernel, device.ordinal);
  CUkernel handle = slot == nullptr ? nullptr : slot->handle.load(std::memory_order_acquire);
  if (handle == nullptr) return load_missing(bucket, kernel, device);
  binaries_.counters().memory_hits.fetch_add(1, std::memory_order_relaxed);
  return handle;
}

CUkernel Runtime::load_missing(std::atomic<Slot*>& bucket, const Kernel& kernel,
                               const Device& device) {
  const Source source = render(kernel, *device.target().architecture);
  const std::string key = source.key().hex();
  Slot* slot = nullptr;
  Build* build = nullptr;
  {
    const std::scoped_lock lock(inserting_);
    slot = find(bucket, kernel, device.ordinal);
    if (slot == nullptr) {
      slot = &slots_.emplace_back(kernel, device.ordinal, bucket.load());
      bucket.store(slot, std::memory_order_release);
    }
    build = &builds_[key];
  }

  const auto load_entry = [&](const cache::Entry& entry) {
    slot->handle = load_kernel(entry, device, kernel.cluster, kernel.shared_bytes);
    if (!build->entry) build->entry = entry;
  };
  const std::scoped_lock lock(build->mutex);
  if (!build->entry) {
    binaries_.serve(source, driver().major(), load_entry);
  } else {
    if (slot->handle == nullptr) load_entry(*build->entry);
    ++binaries_.counters().memory_hits;
  }
  return slot->handle;
}

void Runtime::launch(std::span<const Launch> launches, const void* const* params,
                     const Device& device, CUstream stream) {
  std::array<CUkernel, kMaxLaunches> handles{};
  for (std::size_t i = 0; i < launches.size(); ++i) handles.at(i) = load(launches[i].kernel, device);
  for (std::size_t i = 0; i < launches.size(); ++i) {
    const Kernel& kernel = launches[i].kernel;
    launch_kernel(handles[i], device, launches[i].blocks, kernel.threads, kernel.cluster,
                  kernel.shared_bytes, params[i], stream);
  }
}

}  // namespace lathe::jit
