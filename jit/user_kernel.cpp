#include "jit/user_kernel.h"

#include <algorithm>

#include "common/types.h"
#include "jit/manifest_entry.h"

namespace lathe::jit {

UserKernel::UserKernel(Runtime& runtime, const lathe_template& source, CUstream stream)
    : runtime_(runtime), template_(source) {
  function_for(DeviceScope(stream, nullptr), 0, 0);
}

CUfunction UserKernel::function_for(const DeviceScope& scope, unsigned cluster,
                                    unsigned shared_bytes) {
  const std::scoped_lock lock(mutex_);
  Loaded& loaded = loaded_[scope.context().id];
  if (loaded.function != nullptr && cluster <= loaded.cluster &&
      shared_bytes <= loaded.shared_bytes)
    return loaded.function;
  Loaded wanted{nullptr, larger(cluster, loaded.cluster),
                larger(shared_bytes, loaded.shared_bytes)};
  const Device& device = scope.device();
  with_manifest_entry(
      runtime_, scope, "templates", [&] { return template_.entry(); },
      [&] {
        wanted.function = runtime_.load(template_.source(*device.target().architecture), device,
                                        wanted.cluster, wanted.shared_bytes);
      });
  return (loaded = wanted).function;
}

std::vector<std::size_t> UserKernel::parameter_sizes(CUstream stream) {
  if (driver().parameter_info == nullptr)
    fail(LATHE_ERROR_UNSUPPORTED,
         "only a driver for CUDA 12.4 or later tells a kernel's parameters");
  const DeviceScope scope(stream, nullptr);
  CUfunction function = function_for(scope, 0, 0);
  for (std::vector<std::size_t> sizes;;) {
    std::size_t offset = 0;
    std::size_t bytes = 0;
    const CUresult result = driver().parameter_info(function, sizes.size(), &offset, &bytes);
    if (result == CUDA_ERROR_INVALID_VALUE) return sizes;  // it is past the last
    check(result, "ask for the kernel's parameters");
    sizes.push_back(bytes);
  }
}

void UserKernel::launch(const lathe_launch_args& args, CUstream stream) {
  constexpr unsigned kMaxThreads = 1024;
  constexpr unsigned kMaxRows = 65535;
  const auto or_one = [](unsigned size) { return larger(size, 1U); };
  if (args.block[0] == 0 || std::ranges::max(args.block) > kMaxThreads ||
      args.block[0] * or_one(args.block[1]) * or_one(args.block[2]) > kMaxThreads) {
    reject("block must have from 1 to ", kMaxThreads, " threads");
  }
  if (args.grid[0] > INT32_MAX || larger(args.grid[1], args.grid[2]) > kMaxRows)
    reject("grid may have up to 2^31 - 1 blocks along x, and ", kMaxRows, " along y and z");
  if (args.grid[0] % or_one(args.cluster) != 0) reject("grid[0] must be a multiple of cluster");
  if (args.grid[0] == 0) return;

  const DeviceScope scope(stream, nullptr);
  const Architecture& architecture = *scope.device().target().architecture;
  if (args.cluster > static_cast<unsigned>(architecture.max_cluster) ||
      args.shared_bytes > static_cast<unsigned>(architecture.max_shared_bytes)) {
    reject(architecture.name, " allows a cluster of ", architecture.max_cluster, " and ",
           architecture.max_shared_bytes, " shared_bytes, got ", args.cluster, " and ",
           args.shared_bytes);
  }
  CUlaunchAttribute cluster{};
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {args.cluster, 1, 1};
  const CUlaunchConfig config{args.grid[0],
                              or_one(args.grid[1]),
                              or_one(args.grid[2]),
                              args.block[0],
                              or_one(args.block[1]),
                              or_one(args.block[2]),
                              args.shared_bytes,
                              stream,
                              &cluster,
                              args.cluster > 1 ? 1U : 0U};
  check(driver().launch(&config, function_for(scope, args.cluster, args.shared_bytes),
                        args.arguments, nullptr),
        "launch the kernel");
}

}  // namespace lathe::jit
