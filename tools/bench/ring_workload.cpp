#include "tools/bench/ring_workload.h"

#include <cmath>

#include "ops/delta/replay.h"

namespace lathe::tools {

using namespace delta;

RingWorkload::RingWorkload(Workload& workload, const RuleShape& shape, DType record,
                           const Lengths& batch, bool drafts)
    : shape_(shape),
      batch_(batch),
      first_(workload.buffers.size()),
      is_on_(record != DType::none),
      drafts_(is_on_ && drafts),
      rows_(kLength + (drafts_ ? batch.length : 0)) {
  if (!is_on_) return;
  const std::int64_t all_rows = 2 * batch.sequences * rows_;
  const std::int64_t keys = std::int64_t{shape.key_heads} * shape.key_dim;
  const std::int64_t updates = std::int64_t{shape.heads()} * shape.value_dim;
  Buffer cursors{DType::i32, batch.sequences};
  for (std::int64_t n = 0; n < batch.sequences; ++n) {
    cursors.pattern.push_back(static_cast<double>(records(n)));
    workload.least_bytes +=
        (stores_after(n) ? records(n) : end(n)) * (keys + updates) * size_of(record);
    if (!stores_before(n) && !stores_after(n))
      workload.least_bytes -= updates * shape.state_row_bytes();
  }
  workload.only_reads = true;
  workload.buffers.insert(
      workload.buffers.end(),
      {{record, all_rows * keys, false, 0, 1 / std::sqrt(shape.key_dim)},
       {record, all_rows * updates},
       {DType::f32, all_rows * shape.heads() * shape.decays(), false, -0.02, 0.004},
       cursors,
       counting(batch.sequences, 0, 0)});
}

Values RingWorkload::current_state(const InputReader& read, std::int64_t n,
                                   std::int64_t head) const {
  const std::int64_t slot = batch_.read_slot(n);
  const std::int64_t heads = shape_.heads();
  const std::int64_t size = std::int64_t{shape_.value_dim} * shape_.key_dim;
  Values state = read(kPool, (slot * heads + head) * size, size);
  for (std::int64_t j = 0; j < records(n); ++j) {
    const auto row = [&](std::size_t buffer, std::int64_t count, std::int64_t width) {
      const std::int64_t ring = slot * count + head / (heads / count);
      return read(first_ + buffer, (ring * rows_ + j) * width, width);
    };
    const Values k = row(kKeys, shape_.key_heads, shape_.key_dim);
    const Values u = row(kUpdates, heads, shape_.value_dim);
    Values alpha = row(kGates, heads, shape_.decays());
    for (double& value : alpha) value = std::exp(value);
    for (std::size_t i = 0; i < state.size(); ++i)
      state[i] = alpha[i % alpha.size()] * state[i] + u[i / k.size()] * k[i % k.size()];
  }
  return state;
}

template <>
Workload workload_for<Flush>(const ops::Problem& whole, const FlushProblem& problem) {
  const DecodeProblem decode = problem.as_decode();
  const RuleShape shape = decode.shape;
  Lengths batch(decode.batch);
  batch.length = 0;
  const std::int64_t head_size = std::int64_t{shape.value_dim} * shape.key_dim;
  Workload workload;
  workload.buffers = shared_buffers(batch, shape.state, shape.heads() * head_size, DType::none, 0);
  const RingWorkload ring(workload, shape, problem.record, batch, false);
  // The ring took every state's store away, and a flush reads and stores them all.
  workload.least_bytes += 3 * batch.sequences * shape.heads() * head_size * size_of(shape.state);
  workload.only_reads = false;
  workload.activations = {kIndices, kIndices};
  workload.call = [=](const Views& views) {
    lathe_gated_delta_flush_args args{};
    args.pool = views(kPool, {shape.heads(), shape.value_dim, shape.key_dim});
    args.indices = views(kIndices);
    args.write_indices = views(kWriteIndices);
    ring.give(args, views);
    return Invocation(whole.op(), args).complete(whole, views);
  };
  workload.expect = [=](const InputReader& read) {
    std::vector<Expectation> expected;
    const std::int64_t head = shape.heads() - 1;
    for (std::int64_t n = 0; n < batch.sequences; ++n) {
      if (!batch.is_sampled(n)) continue;
      expected.push_back({kPool, (batch.write_slot(n) * shape.heads() + head) * head_size,
                          ring.current_state(read, n, head)});
    }
    return expected;
  };
  return workload;
}

// A forced flush empties the rings, and the step that is checked then leaves its tokens in them.
template <>
Workload workload_for<Advance>(const ops::Problem& whole, const AdvanceProblem& problem) {
  enum : std::size_t { kCursors, kForced };
  constexpr int kTokens = 3;
  const auto advance = [=](const Views& views, bool is_forced) {
    lathe_gated_delta_advance_args args{};
    args.cursors = views(kCursors);
    if (is_forced) args.force_flush = views(kForced);
    args.tokens = kTokens;
    args.ring_rows = 16;
    return Invocation(whole.op(), args).complete(whole, views);
  };
  Workload workload;
  workload.buffers = {counting(problem.sequences, 1, 0), counting(problem.sequences, 1, 0)};
  workload.least_bytes = 2 * problem.sequences * size_of(DType::i32);
  workload.call = [=](const Views& views) { return advance(views, false); };
  workload.restart = [=](const Views& views) { return std::vector{advance(views, true)}; };
  workload.expect = [=](const InputReader& /*read*/) {
    return std::vector<Expectation>{{kCursors, 0, Values(problem.sequences, kTokens)}};
  };
  return workload;
}

}  // namespace lathe::tools
