// Checks on one tensor argument. None allocates unless it fails.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "common/types.h"
#include "jit/error.h"

namespace lathe::ops {

// Whether a call will touch its tensors, or only asks about their shapes.
enum class Data { needed, ignored };

enum class Access { read, write };

inline bool is_present(const lathe_tensor& tensor) { return tensor.dtype != LATHE_DTYPE_NONE; }

// A run of dtypes that an argument may have.
struct DTypes {
  DType first;
  DType last;
  const char* names;

  bool hold(DType type) const { return type >= first && type <= last; }
};

inline constexpr DTypes kReals{DType::f16, DType::f64, "fp16, bf16, fp32 or fp64"};
inline constexpr DTypes kFloats{DType::f16, DType::f32, "fp16, bf16 or fp32"};
inline constexpr DTypes kHalves{DType::f16, DType::bf16, "fp16 or bf16"};
inline constexpr DTypes kSingles{DType::f32, DType::f32, "fp32"};
inline constexpr DTypes kIndices{DType::i32, DType::i64, "int32 or int64"};
inline constexpr DTypes kInts{DType::i32, DType::i32, "int32"};
inline constexpr DTypes kFlags{DType::flag, DType::flag, "bool"};

struct Argument {
  const char* name;
  const lathe_tensor& tensor;
  const DTypes& accepted = kReals;

  DType dtype() const { return static_cast<DType>(tensor.dtype); }
  bool present() const { return is_present(tensor); }
  std::span<const std::int64_t> shape() const {
    return {tensor.shape, static_cast<std::size_t>(tensor.rank)};
  }
};

std::string shape_text(std::span<const std::int64_t> shape);

// Returns the element count of a tensor that is well formed, and 0 for one that is absent.
// Its extent in bytes is then far from overflowing.
std::int64_t check_given(const Argument& argument, Data data);

inline std::int64_t check_optional(const Argument& argument, Data data) {
  const lathe_tensor& tensor = argument.tensor;
  const bool absent = !argument.present() && tensor.data == nullptr && tensor.rank == 0;
  return absent ? 0 : check_given(argument, data);
}

void require(const Argument& argument);

inline void check_required(const Argument& argument, Data data) {
  check_optional(argument, data);
  require(argument);
}

void require_dtype(const Argument& argument, DType expected, const char* reason);
void require_shape(const Argument& argument, std::span<const std::int64_t> expected,
                   const char* reason);
void require_shape(const Argument& argument, std::span<const std::int64_t> leading,
                   std::initializer_list<std::int64_t> rest, const char* reason);

void require_rank(const Argument& argument, int least, int most, const char* axes);

// The last `axes` axes must be dense and row-major.
void require_contiguous(const Argument& argument, int axes);

// Of the first `axes` axes. It saturates.
std::int64_t count_positions(const Argument& argument, int axes);

// The one stride that steps through the first `axes` axes, or 0 if they have one position.
std::int64_t merged_stride(const Argument& argument, int axes);

// Each run of the last `axes` axes must begin at a multiple of `bytes`.
void require_aligned(const Argument& argument, int axes, int bytes);

}  // namespace lathe::ops
