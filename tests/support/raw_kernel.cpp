#include "tests/support/raw_kernel.h"

#include "base/error.h"
#include "jit/compiler.h"
#include "jit/loader.h"
#include "tests/support/backend.h"
#include "tools/bench/bench_data.h"

namespace lathe::test {

RawKernel::RawKernel(const std::string& body, Geometry geometry, bool waits) : geometry_(geometry) {
  const std::string text = concat(R"(#include "common/panel.cuh"
using namespace lathe;
extern "C" __global__ void raw(u32* data) {
  using namespace lathe::ptx;
  u32* shared = reinterpret_cast<u32*>(shared_memory());
  const u32 t = thread_index();
  const u32 b = block_index();
)",
                                  waits ? "wait_for_prior_grid();\n" : "", body, "\n}\n");
  const jit::Device& device = current_device();
  const jit::Source source = jit::make_source("test", "raw", text, *device.architecture);
  kernel_ = jit::load_kernel(
      jit::compile(jit::nvrtc(jit::driver().major(), *source.architecture), source), device,
      geometry.cluster, geometry.shared_bytes);
}

void RawKernel::launch(void* data, CUstream stream) const {
  jit::ReadyLaunch(kernel_, current_device(), geometry_.blocks, geometry_.threads,
                   geometry_.cluster, geometry_.shared_bytes)(&data, stream);
}

std::vector<u32> RawKernel::run(std::vector<u32> data) const {
  const std::size_t bytes = data.size() * sizeof(u32);
  const tools::DeviceMemory memory(bytes);
  const auto address = reinterpret_cast<CUdeviceptr>(memory.data());
  jit::check(jit::driver().copy_to_device(address, data.data(), bytes), "upload");
  launch(memory.data(), nullptr);
  jit::check(jit::driver().copy_to_host(data.data(), address, bytes), "download");
  return data;
}

}  // namespace lathe::test
