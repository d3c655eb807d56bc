#include "jit/loader.h"

#include <array>
#include <map>
#include <mutex>

namespace lathe::jit {
namespace {

// Older drivers refuse to load while any thread captures a graph in global mode.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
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
    check(driver().load_library(&library, entry.binary.data(), nullptr, nullptr, 0, nullptr, nullptr,
                                0),
          "load a kernel");
    check(driver().library_kernel(&kernel, library, entry.name.c_str()), "find a kernel's entry");
  }
  return kernel;
}

}  // namespace

CUkernel load_kernel(const cache::Entry& entry, const Device& device, unsigned cluster,
                     unsigned shared_bytes) {
  constexpr unsigned kDefaultSharedBytes = 48 * 1024;
  constexpr unsigned kPortableCluster = 8;
  const RelaxedCapture relaxed;
  CUkernel kernel = library_kernel(entry);
  const auto set = [&](CUfunction_attribute attribute, unsigned value) {
    check(driver().set_kernel_attribute(attribute, static_cast<int>(value), kernel, device.handle),
          "set a kernel's attributes");
  };
  if (shared_bytes > kDefaultSharedBytes) {
    set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
  }
  if (cluster > kPortableCluster) set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  // Loading is lazy until something asks for the function.
  CUfunction function = nullptr;
  check(driver().kernel_function(&function, kernel), "load a kernel on the GPU");
  return kernel;
}

void launch_kernel(CUkernel kernel, const Device& device, unsigned blocks, unsigned threads,
                   unsigned cluster, unsigned shared_bytes, const void* params, CUstream stream) {
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (device.architecture->has_dependent_launch()) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {cluster, 1, 1};
  }
  const CUlaunchConfig config{blocks, 1, 1, threads, 1, 1, shared_bytes, stream, attributes.data(),
                              count};
  void* argument = const_cast<void*>(params);
  check(driver().launch(&config, reinterpret_cast<CUfunction>(kernel), &argument, nullptr),
        "launch a kernel");
}

}  // namespace lathe::jit
