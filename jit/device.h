// The GPUs of this process, and which of them a call is meant for.
#pragma once

#include <span>
#include <string>

#include "jit/driver.h"
#include "jit/target.h"

namespace lathe::jit {

struct Device {
  int ordinal;
  CUdevice handle;
  std::string name;
  int major;
  int minor;
  int sm_count;
  const Architecture* architecture;  // null if lathe has no kernels for it

  // Fails with LATHE_ERROR_UNSUPPORTED if there is no architecture.
  Target target() const;
};

std::span<const Device> devices();
const Device& device_at(int ordinal);

// See lathe_use_device.
int exchange_thread_device(int ordinal);

// What a DeviceScope has found out, which a later call can confirm with fewer questions.
struct KnownContext {
  // True if a scope for this stream would find the same context, and find it current.
  bool still_serves(CUstream stream) const;

  const Device* device = nullptr;
  CUcontext handle = nullptr;
  // Unlike the handle, this is never used again, not even after a reset of the device.
  unsigned long long id = 0;
  bool was_current = false;
};

// Makes the context of a stream current, and puts back what was current before.
class DeviceScope {
 public:
  // `data` may be null. It names the device on a thread that has no context.
  DeviceScope(CUstream stream, const void* data);
  explicit DeviceScope(const Device& device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  const Device& device() const { return *context_.device; }
  const KnownContext& context() const { return context_; }

 private:
  void enter(CUcontext current);

  KnownContext context_;
};

}  // namespace lathe::jit
