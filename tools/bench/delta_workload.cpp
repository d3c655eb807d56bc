#include <cmath>

#include "ops/delta/decode.h"
#include "ops/delta/prefill.h"
#include "tools/bench/ring_workload.h"

namespace lathe::tools {
namespace {

using namespace delta;

enum : std::size_t { kQ = kOwnBuffers, kK, kV, kG, kBeta };

void expect_head(const RuleShape& shape, const Lengths& batch, const RingWorkload& ring,
                 bool l2norm, std::int64_t n, int head, const InputReader& read,
                 std::vector<Expectation>& expected) {
  const std::int64_t heads = shape.heads();
  const std::int64_t size = std::int64_t{shape.value_dim} * shape.key_dim;
  const std::int64_t destination = (batch.write_slot(n) * heads + head) * size;
  Values state = ring.current_state(read, n, head);
  if (ring.stores_before(n)) expected.push_back({kPool, destination, state});
  for (std::int64_t token = n * batch.length; token < (n + 1) * batch.length; ++token) {
    const auto row = [&](std::size_t buffer, std::int64_t count, std::int64_t width) {
      return read(buffer, (token * count + head / (heads / count)) * width, width);
    };
    Values alpha = row(kG, heads, shape.decays());
    for (double& value : alpha) value = std::exp(value);
    const RuleToken given{
        row(kQ, shape.query_heads, shape.key_dim), row(kK, shape.key_heads, shape.key_dim),
        row(kV, shape.value_heads, shape.value_dim), alpha, row(kBeta, heads, 1)[0]};
    Values out = reference_step(state, given, l2norm, 1 / std::sqrt(shape.key_dim));
    if (token % 37 == 0 || token + 1 == (n + 1) * batch.length) {
      expected.push_back({kOut, (token * heads + head) * shape.value_dim, std::move(out)});
    }
  }
  if (ring.stores_after(n)) expected.push_back({kPool, destination, std::move(state)});
}

// Decode normalises q and k. Prefill is given keys of about unit length.
Workload rule_workload(const ops::Problem& whole, const ops::BatchProblem& problem,
                       const RuleShape& shape, DType record, bool prefill) {
  const Lengths batch(problem, prefill);
  const std::int64_t heads = shape.heads();
  const std::int64_t state_size = heads * shape.value_dim * shape.key_dim;
  const auto input = [&](DType dtype, std::int64_t count, int width, double deviation = 1) {
    return Buffer{.dtype = dtype,
                  .count = batch.tokens() * count * width,
                  .deviation = deviation,
                  .misalignment = problem.aligned != 0 ? 0 : size_of(dtype)};
  };
  Workload workload;
  workload.buffers =
      shared_buffers(batch, shape.state, state_size, shape.out, heads * shape.value_dim);
  workload.buffers.insert(
      workload.buffers.end(),
      {input(shape.keys, shape.query_heads, shape.key_dim),
       input(shape.keys, shape.key_heads, shape.key_dim, 1 / std::sqrt(shape.key_dim)),
       input(shape.dtype, shape.value_heads, shape.value_dim),
       {DType::f32, batch.tokens() * heads * shape.decays(), false, -0.02, 0.004},
       {DType::f32, batch.tokens() * heads, false, 0.5, 0.1}});
  // Beside a state, one token is not worth counting.
  for (const std::size_t buffer :
       std::initializer_list<std::size_t>{kPool, kQ, kK, kV, kOut, kG, kBeta}) {
    if (buffer != kPool && batch.length == 1) break;
    workload.least_bytes +=
        workload.buffers[buffer].count * size_of(workload.buffers[buffer].dtype);
  }
  workload.activations = {kQ, kV};
  const RingWorkload ring(workload, shape, record, batch, batch.length > 1);

  workload.call = [=](const Views& views) {
    auto args = shared_args<lathe_gated_delta_args>(views);
    args.q = views(kQ, {shape.query_heads, shape.key_dim});
    args.k = views(kK, {shape.key_heads, shape.key_dim});
    args.v = views(kV, {shape.value_heads, shape.value_dim});
    args.out = views(kOut, {heads, shape.value_dim});
    args.g = shape.channel_decay != 0 ? views(kG, {heads, shape.key_dim}) : views(kG, {heads});
    args.beta = views(kBeta, {heads});
    args.pool = views(kPool, {heads, shape.value_dim, shape.key_dim});
    args.l2norm = !prefill;
    ring.give(args, views);
    return Invocation(whole.op(), args).complete(whole, views);
  };

  workload.expect = [=](const InputReader& read) {
    std::vector<Expectation> expected;
    for (std::int64_t n = 0; n < batch.sequences; ++n) {
      if (!batch.is_sampled(n)) continue;
      for (const int head : {0, shape.heads() - 1})
        expect_head(shape, batch, ring, !prefill, n, head, read, expected);
    }
    for (Expectation& part : expected) part.tolerance = prefill ? kChunkedTolerance : 0;
    return expected;
  };
  return workload;
}

}  // namespace

template <>
Workload workload_for<Decode>(const ops::Problem& whole, const DecodeProblem& problem) {
  return rule_workload(whole, problem.batch, problem.shape, problem.record, false);
}

template <>
Workload workload_for<Prefill>(const ops::Problem& whole, const PrefillProblem& problem) {
  return rule_workload(whole, problem.batch, problem.shape, DType::none, true);
}

}  // namespace lathe::tools
