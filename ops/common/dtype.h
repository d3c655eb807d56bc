// Dtypes on the host: their names, and conversions to and from double.
#pragma once

#include <cstddef>

#include "common/types.h"

namespace lathe::ops {

const char* name_of(DType type);

// To the nearest value of the type, ties to even.
double round_to(DType type, double value);

void write_element(DType type, void* array, std::size_t index, double value);
double read_element(DType type, const void* array, std::size_t index);

// The largest relative error of one rounding.
double unit_roundoff(DType type);

}  // namespace lathe::ops
