#include "ops/delta/panel_maps.h"

#include <array>
#include <cstring>

#include "jit/driver.h"

namespace lathe::delta {
namespace {

bool exists(const TokenView& ready) { return ready.token_stride != 0; }

// Calls visit(map, view, heads, width) for the maps in use. Only the last two depend on `shape`.
template <class Visit>
void for_each_map(PrefillParams& params, const RuleShape& shape, const Visit& visit) {
  const RuleParams& rule = params.rule;
  const PrefillConfig layout = ChainConfig{shape}.layout();
  // With prepared queries, no pipeline reads the caller's q and k.
  if (exists(params.ready_q)) {
    visit(params.q_map, params.ready_q, layout.ready_query_heads(), shape.key_dim);
  } else {
    visit(params.q_map, rule.q, shape.query_heads, shape.key_dim);
    visit(params.k_map, rule.k, shape.key_heads, shape.key_dim);
  }
  if (exists(params.ready_k))
    visit(params.ready_k_map, params.ready_k, layout.ready_key_heads(), shape.key_dim);
  visit(params.v_map, rule.v, shape.value_heads, shape.value_dim);
  visit(params.out_map, rule.out, shape.heads(), shape.value_dim);
}

}  // namespace

bool map_view(TensorMap& map, const TokenView& view, const Sequences& all, int heads, int width) {
  const int sequences = all.cu_seqlens.columns != 0 ? 1 : all.count;
  const std::array<int, 4> counts{width, heads, all.tokens, sequences};
  const std::array<i64, 3> steps{view.head_stride, view.token_stride, view.sequence_stride};
  std::array<cuuint64_t, 4> sizes{static_cast<cuuint64_t>(width)};
  std::array<cuuint64_t, 3> strides{};
  for (int axis = 1; axis < 4; ++axis) {
    sizes[axis] = counts[axis];
    strides[axis - 1] = counts[axis] == 1 ? kWordBytes : steps[axis - 1];
    // The driver's manual has no word on repeated rows.
    if (strides[axis - 1] == 0) return false;
  }
  constexpr std::array<cuuint32_t, 4> kBox{kChunk, 1, kChunk, 1};
  constexpr std::array<cuuint32_t, 4> kDense{1, 1, 1, 1};
  CUtensorMap encoded;
  const CUresult result = jit::driver().encode_tensor_map(
      &encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), view.data, sizes.data(),
      strides.data(), kBox.data(), kDense.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  static_assert(sizeof(encoded) == sizeof(map));
  std::memcpy(&map, &encoded, sizeof(map));
  return result == CUDA_SUCCESS;
}

void map_panels(PrefillParams& params, const RuleShape& shape) {
  const Sequences& all = params.rule.sequences;
  params.mapped = all.tokens >= kChunk;
  for_each_map(params, shape, [&](TensorMap& map, const TokenView& view, int heads, int width) {
    params.mapped = params.mapped != 0 && map_view(map, view, all, heads, width);
  });
}

void move_panel_maps(PrefillParams& params) {
  const jit::Driver& driver = jit::driver();
  for_each_map(params, {},
               [&](TensorMap& map, const TokenView& view, int /*heads*/, int /*width*/) {
                 jit::check(driver.move_tensor_map(reinterpret_cast<CUtensorMap*>(&map), view.data),
                            "describe a tensor to the copy engine");
               });
}

}  // namespace lathe::delta
