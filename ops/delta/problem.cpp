#include "ops/delta/problem.h"

#include "ops/common/dtype.h"
#include "ops/common/tensor.h"

namespace lathe::delta {
namespace {

void check_dtype(const char* name, DType dtype) {
  if (!ops::kFloats.hold(dtype)) {
    reject(name, " must be ", ops::kFloats.names, ", got ", ops::name_of(dtype));
  }
}

}  // namespace

void check_shape(const RuleShape& shape) {
  check_dtype("dtype", shape.dtype);
  check_dtype("state_dtype", shape.state);
  for (const int count : {shape.query_heads, shape.key_heads, shape.value_heads}) {
    if (shape.heads() % count != 0) {
      reject(
          "the heads do not divide: each count must divide the larger of the query and the value "
          "heads, got ",
          shape.query_heads, " query, ", shape.key_heads, " key and ", shape.value_heads,
          " value heads");
    }
  }
}

void check_shape(const ConvShape& shape) {
  check_dtype("dtype", shape.dtype);
  check_dtype("state_dtype", shape.state);
  check_dtype("weight", shape.weight);
  if (shape.bias != DType::none) check_dtype("bias", shape.bias);
  if (shape.width < 2) reject("width must be from 2 to ", kMaxWidth, ", got ", shape.width);
}

}  // namespace lathe::delta
