// What the workloads of the ops on sequences share. As in an engine, states lie in a pool, and
// longer sequences are packed. Sequences read the pool's first half in reverse and write its
// second, so that a replay gives the same result.
#pragma once

#include "ops/core/batch.h"
#include "tools/bench/workload.h"

namespace lathe::tools {

enum : std::size_t { kPool, kIndices, kWriteIndices, kStarts, kOut, kOwnBuffers };

// A batch of equal lengths.
struct Lengths {
  std::int64_t sequences;
  std::int64_t length;
  bool packed;

  explicit Lengths(const ops::BatchProblem& problem, bool always_packed = false)
      : sequences(problem.sequences), length(problem.length), packed(always_packed || length > 1) {}

  std::int64_t tokens() const { return sequences * length; }
  std::int64_t read_slot(std::int64_t n) const { return sequences - 1 - n; }
  std::int64_t write_slot(std::int64_t n) const { return sequences + n; }
  bool is_sampled(std::int64_t n) const {
    return n == 0 || n == sequences / 2 || n == sequences - 1;
  }
};

inline Buffer counting(std::int64_t count, std::int64_t first, std::int64_t step) {
  Buffer buffer{DType::i32, count};
  for (std::int64_t i = 0; i < count; ++i)
    buffer.pattern.push_back(static_cast<double>(first + i * step));
  return buffer;
}

inline std::vector<Buffer> shared_buffers(const Lengths& batch, DType state,
                                          std::int64_t state_size, DType dtype,
                                          std::int64_t out_size) {
  return {{state, 2 * batch.sequences * state_size},
          counting(batch.sequences, batch.read_slot(0), -1),
          counting(batch.sequences, batch.write_slot(0), 1),
          batch.packed ? counting(batch.sequences + 1, 0, batch.length) : Buffer{},
          {dtype, batch.tokens() * out_size, true}};
}

template <class Args>
Args shared_args(const Views& views) {
  Args args{};
  args.indices = views(kIndices);
  args.write_indices = views(kWriteIndices);
  args.cu_seqlens = views(kStarts);
  return args;
}

}  // namespace lathe::tools
