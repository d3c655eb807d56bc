#include "jit/loader.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/error.h"

namespace lathe::jit {
namespace {

// Older drivers refuse to load while any thread captures a graph in global mode.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver
  ~RelaxedCapture() { driver().exchange_capture_mode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Shared by all lathe contexts, so that creating them in a loop does not pile up code.
CUkernel library_kernel(const cache::Entry& entry) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::string, CUkernel>;
  const std::scoped_lock lock(mutex);
  CUkernel& kernel = loaded[cache::hash(entry.binary).hex()];
  if (kernel == nullptr) {
    CUlibrary library = nullptr;
    check(driver().load_library(&library, entry.binary.data(), nullptr, nullptr, 0, nullptr,
                                nullptr, 0),
          "load a kernel");
    check(driver().library_kernel(&kernel, library, entry.name.c_str()), "find a kernel's entry");
  }
  return kernel;
}

}  // namespace

CUfunction load_kernel(const cache::Entry& entry, const Device& device, unsigned cluster,
                       unsigned shared_bytes) {
  constexpr unsigned kAlwaysAllowedBytes = 48 * 1024;
  const RelaxedCapture relaxed;
  CUkernel kernel = library_kernel(entry);
  const auto set = [&](CUfunction_attribute attribute, unsigned value) {
    check(driver().set_kernel_attribute(attribute, static_cast<int>(value), kernel, device.handle),
          "set a kernel's attributes");
  };
  // Both limits count the kernel's static shared memory too.
  int static_bytes = 0;
  check(driver().kernel_attribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel,
                                  device.handle),
        "read a kernel's attributes");
  const Architecture& architecture = *device.architecture;
  if (static_bytes + shared_bytes > static_cast<unsigned>(architecture.max_shared_bytes)) {
    reject(architecture.name, " allows ", architecture.max_shared_bytes,
           " bytes of shared memory, but ", entry.name, " has ", static_bytes,
           " static ones and is given ", shared_bytes, " more");
  }
  {
    // It only ever rises: two handles of one template may be launched with different sizes.
    static std::mutex mutex;
    static auto& allowed = *new std::map<std::pair<CUkernel, CUdevice>, unsigned>;
    const std::scoped_lock lock(mutex);
    unsigned& most =
        allowed.try_emplace({kernel, device.handle}, kAlwaysAllowedBytes - static_bytes)
            .first->second;
    if (shared_bytes > most) set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
    most = std::max(most, shared_bytes);
  }
  if (cluster > kPortableCluster) set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  // Asking for the function ends lazy loading, and it launches 0.08 us sooner than the kernel.
  CUfunction function = nullptr;
  check(driver().kernel_function(&function, kernel), "load a kernel on the GPU");
  return function;
}

unsigned resident_blocks(CUfunction function, unsigned threads, unsigned shared_bytes) {
  const RelaxedCapture relaxed;
  int count = 0;
  check(driver().resident_blocks(&count, function, static_cast<int>(threads), shared_bytes),
        "ask how many blocks fit");
  return count;
}

ReadyLaunch::ReadyLaunch(CUfunction function, const Device& device, unsigned blocks,
                         unsigned threads, unsigned cluster, unsigned shared_bytes,
                         std::size_t params_offset)
    : launch_(driver().launch),
      function_(function),
      params_offset_(params_offset),
      config_{blocks, 1, 1, threads, 1, 1, shared_bytes, nullptr, nullptr, 0} {
  if (device.architecture->has_dependent_launch()) {
    CUlaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    CUlaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {cluster, 1, 1};
  }
}

void ReadyLaunch::forbid_early_start() {
  if (attributes_[0].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
    attributes_[0].value.programmaticStreamSerializationAllowed = 0;
}

unsigned ReadyLaunch::resident_clusters() {
  const RelaxedCapture relaxed;
  config_.attrs = attributes_.data();
  int count = 0;
  const CUresult result = driver().resident_clusters(&count, function_, &config_);
  if (result == CUDA_ERROR_INVALID_CLUSTER_SIZE) return 0;
  check(result, "ask how many clusters fit");
  return count;
}

}  // namespace lathe::jit
