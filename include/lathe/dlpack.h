/* Optional: views a DLPack tensor as a lathe_tensor. Needs <dlpack/dlpack.h>. */
#ifndef LATHE_DLPACK_H
#define LATHE_DLPACK_H

#include <dlpack/dlpack.h>

#include "lathe/core.h"

/* LATHE_DTYPE_NONE if lathe has no such dtype. */
static inline lathe_dtype lathe_dtype_from_dlpack(DLDataType dtype) {
  /* Older headers lack these codes. */
  enum { kBool = 6, kE4m3 = 10, kE8m0 = 14, kE2m1 = 17 };
  if (dtype.code == kE2m1 && dtype.bits == 4 && dtype.lanes == 2) return LATHE_UINT8;
  if (dtype.lanes != 1) return LATHE_DTYPE_NONE;
  if (dtype.code == kDLBfloat && dtype.bits == 16) return LATHE_BF16;
  if (dtype.code == kDLFloat && dtype.bits == 16) return LATHE_FP16;
  if (dtype.code == kDLFloat && dtype.bits == 32) return LATHE_FP32;
  if (dtype.code == kDLFloat && dtype.bits == 64) return LATHE_FP64;
  if (dtype.code == kDLInt && dtype.bits == 32) return LATHE_INT32;
  if (dtype.code == kDLInt && dtype.bits == 64) return LATHE_INT64;
  if (dtype.bits != 8) return LATHE_DTYPE_NONE;
  if (dtype.code == kBool) return LATHE_BOOL;
  if (dtype.code == kDLUInt || dtype.code == kE8m0) return LATHE_UINT8;
  if (dtype.code == kDLInt) return LATHE_INT8;
  if (dtype.code == kE4m3) return LATHE_FP8_E4M3;
  return LATHE_DTYPE_NONE;
}

/* Returns NULL on success, or what is wrong with the tensor. */
static inline const char* lathe_tensor_from_dlpack(const DLTensor* source, lathe_tensor* tensor) {
  const lathe_dtype dtype = lathe_dtype_from_dlpack(source->dtype);
  if (source->device.device_type != kDLCUDA && source->device.device_type != kDLCUDAManaged) {
    return "is not on a CUDA device";
  }
  if (dtype == LATHE_DTYPE_NONE) return "has a dtype that lathe does not support";
  if (source->ndim < 0 || source->ndim > LATHE_MAX_RANK) return "has more than 8 axes";
  *tensor = lathe_contiguous(source->data ? (char*)source->data + source->byte_offset : NULL, dtype,
                             source->ndim, source->shape);
  for (int32_t axis = 0; source->strides && axis < source->ndim; ++axis) {
    tensor->strides[axis] = source->strides[axis];
  }
  return NULL;
}

#endif
