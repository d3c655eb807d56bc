#include "jit/device.h"

#include <array>
#include <atomic>
#include <utility>
#include <vector>

#include "base/error.h"

namespace lathe::jit {
namespace {

thread_local int thread_device = -1;

std::vector<Device> find_devices() {
  const Driver& api = driver();
  int count = 0;
  check(api.device_count(&count), "count the GPUs");
  if (count == 0) fail(LATHE_ERROR_NO_DRIVER, "the CUDA driver sees no GPU");
  std::vector<Device> found;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice handle = 0;
    check(api.device_get(&handle, ordinal), "open a GPU");
    std::array<char, 256> name{};
    check(api.device_name(name.data(), name.size() - 1, handle), "read a GPU's name");
    const auto attribute = [&](CUdevice_attribute which) {
      int value = 0;
      check(api.device_attribute(&value, which, handle), "read a GPU's attributes");
      return value;
    };
    const int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    const int minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    found.push_back({ordinal, handle, name.data(), major, minor,
                     attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                     planned_on(architecture_for(major, minor))});
  }
  return found;
}

// Retained for good, as the CUDA runtime does: releasing it could destroy it under the caller.
CUcontext primary_context(const Device& device) {
  static auto& contexts = *new std::vector<std::atomic<CUcontext>>(devices().size());
  CUcontext context = contexts[device.ordinal].load(std::memory_order_acquire);
  if (context == nullptr) {
    check(driver().retain_primary_context(&context, device.handle), "start a CUDA context");
    contexts[device.ordinal].store(context, std::memory_order_release);
  }
  return context;
}

const Device& device_holding(const void* data) {
  if (devices().size() == 1) return devices()[0];
  int ordinal = 0;
  if (data == nullptr ||
      driver().pointer_attribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 reinterpret_cast<CUdeviceptr>(data)) != CUDA_SUCCESS) {
    reject("cannot tell which of the ", devices().size(),
           " GPUs is meant: this thread has no CUDA context. Pass a stream of that GPU, or call "
           "lathe_use_device.");
  }
  return device_at(ordinal);
}

bool is_current_context_on(const Device& device) {
  CUdevice handle = -1;
  return driver().current_device(&handle) == CUDA_SUCCESS && handle == device.handle;
}

bool is_default(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

}  // namespace

Target Device::target() const {
  if (architecture == nullptr) {
    fail(LATHE_ERROR_UNSUPPORTED, "GPU ", ordinal, " (", name, ") has compute capability ", major,
         ".", minor, "; lathe needs 8.0 or later");
  }
  return {architecture, sm_count};
}

std::span<const Device> devices() {
  static const auto& found = *new std::vector<Device>(find_devices());
  return found;
}

const Device& device_at(int ordinal) {
  if (ordinal < 0 || static_cast<std::size_t>(ordinal) >= devices().size()) {
    reject("there is no GPU ", ordinal, "; this process sees ", devices().size());
  }
  return devices()[ordinal];
}

int exchange_thread_device(int ordinal) { return std::exchange(thread_device, ordinal); }

bool KnownContext::still_serves(CUstream stream) const {
  // A thread that had to switch may have no context, and tools would report the question's error.
  if (!was_current) return false;
  const Driver& api = driver();
  unsigned long long current_id = 0;
  if (api.context_id(nullptr, &current_id) != CUDA_SUCCESS || current_id != id) return false;
  if (is_default(stream)) return thread_device < 0 || thread_device == device->ordinal;
  CUcontext wanted = nullptr;
  return api.stream_context(stream, &wanted) == CUDA_SUCCESS && wanted == handle;
}

DeviceScope::DeviceScope(CUstream stream, const void* data) {
  const Driver& api = driver();
  const std::span<const Device> all = devices();
  CUcontext current = nullptr;
  check(api.current_context(&current), "find the current CUDA context");

  context_.handle = current;
  if (!is_default(stream)) {
    check(api.stream_context(stream, &context_.handle), "find the stream's CUDA context");
  } else if (thread_device >= 0 || current == nullptr) {
    context_.device = thread_device >= 0 ? &device_at(thread_device) : &device_holding(data);
    // Another context of that GPU, such as a green one, has a default stream of its own.
    if (current == nullptr || !is_current_context_on(device()))
      context_.handle = primary_context(device());
  }
  if (all.size() == 1) context_.device = all.data();
  enter(current);
}

DeviceScope::DeviceScope(const Device& device) : context_{&device, primary_context(device)} {
  enter(nullptr);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver
DeviceScope::~DeviceScope() {
  if (!context_.was_current) driver().pop_context(&context_.handle);
}

void DeviceScope::enter(CUcontext current) {
  const Driver& api = driver();
  check(api.context_id(context_.handle, &context_.id), "identify the CUDA context");
  context_.was_current = context_.handle == current;
  if (!context_.was_current) check(api.push_context(context_.handle), "switch the CUDA context");
  if (context_.device != nullptr) return;
  CUdevice handle = -1;
  const CUresult result = api.current_device(&handle);
  for (const Device& device : devices()) {
    if (result == CUDA_SUCCESS && device.handle == handle) context_.device = &device;
  }
  if (context_.device == nullptr) {
    if (!context_.was_current) api.pop_context(&context_.handle);
    fail_driver_call(result, "find the context's GPU");
  }
}

}  // namespace lathe::jit
