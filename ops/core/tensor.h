// Checks on one tensor argument. None allocates unless it fails.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/dtype.h"
#include "base/error.h"

namespace lathe::ops {

inline bool is_present(const lathe_tensor& tensor) { return tensor.dtype != LATHE_DTYPE_NONE; }

struct Tensor {
  const char* name;
  const lathe_tensor& view;

  DType dtype() const { return static_cast<DType>(view.dtype); }
  bool present() const { return is_present(view); }
  int rank() const { return view.rank; }
  std::span<const std::int64_t> shape() const {
    return {view.shape, static_cast<std::size_t>(view.rank)};
  }
  std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(view.data); }
};

inline constexpr lathe_tensor kNoView{};
inline constexpr Tensor kAbsent{"", kNoView};

std::string shape_text(std::span<const std::int64_t> shape);

// Of a tensor that is present. Its extent in bytes is then far from overflowing.
void check_well_formed(const Tensor& tensor, DTypeSet accepted);
inline void check_rank(const Tensor& tensor) {
  if (tensor.rank() < 0 || tensor.rank() > LATHE_MAX_RANK)
    reject(tensor.name, " may have 0 to ", LATHE_MAX_RANK, " axes, got ", tensor.rank());
}

// The functions below take tensors that are well formed.

void require(const Tensor& tensor);
void require_dtype(const Tensor& tensor, DType expected, const char* reason);
void require_shape(const Tensor& tensor, std::span<const std::int64_t> expected,
                   const char* reason);
void require_shape(const Tensor& tensor, std::span<const std::int64_t> leading,
                   std::initializer_list<std::int64_t> rest, const char* reason);

void require_rank(const Tensor& tensor, int least, int most, const char* axes);

// The last `axes` axes must be dense and row-major.
void require_contiguous(const Tensor& tensor, int axes);

// The product of the first `axes` extents. It saturates instead of overflowing.
std::int64_t count_positions(const Tensor& tensor, int axes);

// An absent tensor has none.
std::int64_t count_elements(const Tensor& tensor);

// The one stride that steps through the first `axes` axes, or 0 if they have one position.
std::int64_t merged_stride(const Tensor& tensor, int axes);

// Each run of the last `axes` axes must begin at a multiple of `bytes`.
void require_aligned(const Tensor& tensor, int axes, int bytes);

bool is_same_view(const lathe_tensor& a, const lathe_tensor& b);

}  // namespace lathe::ops
