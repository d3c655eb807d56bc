// The gated delta rule in chunks of 64 tokens. docs/architecture.md has the formulas.
//
// Operands are fp16 even for bf16 data: on repeated keys, the terms of a chunk cancel, and U alone
// in bf16 would cost 1% of the result.
#pragma once

#include "delta/prefill/carry.cuh"
#include "delta/prefill/helpers.cuh"

namespace lathe::delta {

template <PrefillConfig C>
LATHE_INLINE void prefill(const PrefillParams& p) {
  run_pipeline<C>(p, [&](u32 group) { Carrier<C>(p, group).run(); });
}

}  // namespace lathe::delta
