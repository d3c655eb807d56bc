// The emulated driver: memory.
#include <cstring>

#include "tests/emulator/control.h"
#include "tests/emulator/driver.h"
#include "tests/emulator/tensor_map.h"

using namespace lathe::emulator;

namespace {

constexpr std::size_t kMemoryBytes = std::size_t{2} << 30;

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

bool is_allocated(CUdeviceptr address, std::size_t bytes) {
  return state().memory.device_of(pointer(address), bytes) != Memory::kNoDevice;
}

CUresult copy(void* destination, const void* source, std::size_t bytes, bool in_bounds) {
  if (capture_forbids()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (!in_bounds) return refuse(CUDA_ERROR_INVALID_VALUE, "copy out of bounds");
  std::memcpy(destination, source, bytes);
  return CUDA_SUCCESS;
}

}  // namespace

void lathe_emulator_adopt(void* memory, std::size_t bytes) {
  const std::scoped_lock lock(state().mutex);
  state().memory.adopt(static_cast<char*>(memory), bytes, 0);
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  LATHE_ENTER_WITH_CONTEXT();
  if (capture_forbids()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (bytes > kMemoryBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  *address =
      reinterpret_cast<CUdeviceptr>(state().memory.allocate(bytes, current_context()->device));
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  LATHE_ENTER();
  return state().memory.release(pointer(address)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  LATHE_ENTER_WITH_CONTEXT();
  *free = *total = kMemoryBytes;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  LATHE_ENTER();
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<int*>(value) = state().memory.device_of(pointer(address), 1);
  return is_allocated(address, 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyHtoD(CUdeviceptr destination, const void* source, std::size_t bytes) {
  LATHE_ENTER_WITH_CONTEXT();
  return copy(pointer(destination), source, bytes, is_allocated(destination, bytes));
}

CUresult cuMemcpyDtoH(void* destination, CUdeviceptr source, std::size_t bytes) {
  LATHE_ENTER_WITH_CONTEXT();
  return copy(destination, pointer(source), bytes, is_allocated(source, bytes));
}

CUresult cuMemcpyDtoD(CUdeviceptr destination, CUdeviceptr source, std::size_t bytes) {
  LATHE_ENTER_WITH_CONTEXT();
  return copy(pointer(destination), pointer(source), bytes,
              is_allocated(destination, bytes) && is_allocated(source, bytes));
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* /*steps*/,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  LATHE_ENTER_WITH_CONTEXT();
  if (type != CU_TENSOR_MAP_DATA_TYPE_UINT16 || rank != 4 ||
      swizzle != CU_TENSOR_MAP_SWIZZLE_128B || box[0] != 64 || box[1] * box[2] * box[3] != 64 ||
      sizes[0] % 8 != 0) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  MappedTensor tensor{static_cast<char*>(data), {sizes[0]}, {2}, 0};
  bool legal = reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  for (unsigned axis = 1; axis < rank; ++axis) {
    tensor.sizes[axis] = sizes[axis];
    tensor.strides[axis] = strides[axis - 1];
    if (box[axis] > 1) tensor.row_axis = axis;
    legal = legal && sizes[axis] > 0 && strides[axis - 1] % 16 == 0 && strides[axis - 1] >> 40 == 0;
  }
  std::memcpy(map, &tensor, sizeof(tensor));
  return legal ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* data) {
  LATHE_ENTER_WITH_CONTEXT();
  if (reinterpret_cast<std::uintptr_t>(data) % 16 != 0) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(reinterpret_cast<char*>(map) + offsetof(MappedTensor, data), &data, sizeof(data));
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8(CUdeviceptr destination, unsigned char value, std::size_t bytes) {
  LATHE_ENTER_WITH_CONTEXT();
  if (!is_allocated(destination, bytes))
    return refuse(CUDA_ERROR_INVALID_VALUE, "fill out of bounds");
  std::memset(pointer(destination), value, bytes);
  return CUDA_SUCCESS;
}
