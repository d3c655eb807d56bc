// As an engine calls the ops: states lie in a pool, and longer sequences are packed. Sequences read
// the pool's first half in reverse and write its second, so that a replay gives the same result.
#include "ops/delta/workloads.h"

#include <cmath>

#include "ops/delta/calls.h"
#include "ops/delta/reference.h"

namespace lathe::delta {
namespace {

enum : std::size_t { kPool, kIndices, kWriteIndices, kStarts, kOut, kOwnBuffers };

// A batch of equal lengths.
struct Lengths {
  std::int64_t sequences;
  std::int64_t length;
  bool packed;

  explicit Lengths(const BatchProblem& problem, bool always_packed = false)
      : sequences(problem.sequences),
        length(problem.rows * problem.tokens / problem.sequences),
        packed(always_packed || length > 1) {}

  std::int64_t tokens() const { return sequences * length; }
  std::int64_t read_slot(std::int64_t n) const { return sequences - 1 - n; }
  std::int64_t write_slot(std::int64_t n) const { return sequences + n; }
  bool is_sampled(std::int64_t n) const {
    return n == 0 || n == sequences / 2 || n == sequences - 1;
  }
};

ops::Buffer counting(std::int64_t count, std::int64_t first, std::int64_t step) {
  ops::Buffer buffer{DType::i32, count};
  for (std::int64_t i = 0; i < count; ++i)
    buffer.pattern.push_back(static_cast<double>(first + i * step));
  return buffer;
}

std::vector<ops::Buffer> shared_buffers(const Lengths& batch, DType state, std::int64_t state_size,
                                        DType dtype, std::int64_t out_size) {
  return {{state, 2 * batch.sequences * state_size},
          counting(batch.sequences, batch.read_slot(0), -1),
          counting(batch.sequences, batch.write_slot(0), 1),
          batch.packed ? counting(batch.sequences + 1, 0, batch.length) : ops::Buffer{},
          {dtype, batch.tokens() * out_size, true}};
}

template <class Args>
Args shared_args(const ops::Views& views) {
  Args args{};
  args.indices = views(kIndices);
  args.write_indices = views(kWriteIndices);
  args.cu_seqlens = views(kStarts);
  args.config = views.call.config;
  return args;
}

enum : std::size_t { kQ = kOwnBuffers, kK, kV, kG, kBeta };

void expect_head(const RuleShape& shape, const Lengths& batch, bool l2norm, std::int64_t n,
                 int head, const ops::InputReader& read, std::vector<ops::Expectation>& expected) {
  const std::int64_t heads = shape.heads();
  const std::int64_t size = std::int64_t{shape.value_dim} * shape.key_dim;
  Values state = read(kPool, (batch.read_slot(n) * heads + head) * size, size);
  for (std::int64_t token = n * batch.length; token < (n + 1) * batch.length; ++token) {
    const auto row = [&](std::size_t buffer, std::int64_t count, std::int64_t width) {
      return read(buffer, (token * count + head / (heads / count)) * width, width);
    };
    const RuleToken given{row(kQ, shape.query_heads, shape.key_dim),
                          row(kK, shape.key_heads, shape.key_dim),
                          row(kV, shape.value_heads, shape.value_dim),
                          std::exp(row(kG, heads, 1)[0]), row(kBeta, heads, 1)[0]};
    Values out = reference_step(state, given, l2norm, 1 / std::sqrt(shape.key_dim));
    if (token % 37 == 0 || token + 1 == (n + 1) * batch.length) {
      expected.push_back({kOut, (token * heads + head) * shape.value_dim, std::move(out)});
    }
  }
  expected.push_back({kPool, (batch.write_slot(n) * heads + head) * size, std::move(state)});
}

// Decode normalises q and k. Prefill is given keys of about unit length.
ops::Workload rule_workload(const BatchProblem& problem, const RuleShape& shape, bool prefill,
                            bool batch_invariant) {
  const Lengths batch(problem, prefill);
  const std::int64_t heads = shape.heads();
  const std::int64_t state_size = heads * shape.value_dim * shape.key_dim;
  const auto input = [&](std::int64_t count, int width, double deviation = 1) {
    return ops::Buffer{.dtype = shape.dtype,
                       .count = batch.tokens() * count * width,
                       .deviation = deviation,
                       .misalignment = problem.aligned ? 0 : size_of(shape.dtype)};
  };
  ops::Workload workload;
  workload.buffers =
      shared_buffers(batch, shape.state, state_size, shape.dtype, heads * shape.value_dim);
  workload.buffers.insert(workload.buffers.end(),
                          {input(shape.query_heads, shape.key_dim),
                           input(shape.key_heads, shape.key_dim, 1 / std::sqrt(shape.key_dim)),
                           input(shape.value_heads, shape.value_dim),
                           {DType::f32, batch.tokens() * heads, false, -0.02, 0.004},
                           {DType::f32, batch.tokens() * heads, false, 0.5, 0.1}});
  // Beside a state, one token is not worth counting.
  for (const std::size_t buffer :
       std::initializer_list<std::size_t>{kPool, kQ, kK, kV, kOut, kG, kBeta}) {
    if (buffer != kPool && batch.length == 1) break;
    workload.least_bytes +=
        workload.buffers[buffer].count * size_of(workload.buffers[buffer].dtype);
  }

  workload.run = [=, buffers = workload.buffers](const ops::Call& call) {
    const ops::Views views{buffers, call};
    auto args = shared_args<lathe_gated_delta_args>(views);
    args.q = views(kQ, {shape.query_heads, shape.key_dim});
    args.k = views(kK, {shape.key_heads, shape.key_dim});
    args.v = views(kV, {shape.value_heads, shape.value_dim});
    args.out = views(kOut, {heads, shape.value_dim});
    args.g = views(kG, {heads});
    args.beta = views(kBeta, {heads});
    args.pool = views(kPool, {heads, shape.value_dim, shape.key_dim});
    args.l2norm = !prefill;
    args.batch_invariant = batch_invariant;
    args.workspace = call.workspace;
    args.workspace_bytes = call.workspace_bytes;
    (prefill ? launch_prefill : launch_decode)(call.runtime, args, call.stream);
  };

  workload.expect = [=](const ops::InputReader& read) {
    std::vector<ops::Expectation> expected;
    for (std::int64_t n = 0; n < batch.sequences; ++n) {
      if (!batch.is_sampled(n)) continue;
      for (const int head : {0, shape.heads() - 1})
        expect_head(shape, batch, !prefill, n, head, read, expected);
    }
    for (ops::Expectation& part : expected) part.tolerance = prefill ? kChunkedTolerance : 0;
    return expected;
  };
  return workload;
}

}  // namespace

ops::Workload workload_for(const DecodeProblem& problem) {
  return rule_workload(problem, problem.shape, false, false);
}

ops::Workload workload_for(const PrefillProblem& problem) {
  return rule_workload(problem, problem.shape, true, problem.batch_invariant);
}

ops::Workload workload_for(const ConvProblem& problem) {
  enum : std::size_t { kX = kOwnBuffers, kWeight, kBias };
  const Lengths batch(problem);
  const ConvShape shape = problem.shape;
  const std::int64_t channels = shape.channels;
  const std::int64_t state_size = channels * shape.window();
  ops::Workload workload;
  workload.buffers = shared_buffers(batch, shape.state, state_size, shape.dtype, channels);
  workload.buffers.insert(workload.buffers.end(),
                          {{shape.dtype, batch.tokens() * channels, false, 0, 1,
                            problem.aligned ? 0 : size_of(shape.dtype)},
                           {shape.weight, channels * shape.width, false, 0, 0.5},
                           {shape.bias, shape.bias == DType::none ? 0 : channels}});
  workload.least_bytes = 2 * (batch.tokens() * channels * size_of(shape.dtype) +
                              batch.sequences * state_size * size_of(shape.state));

  workload.run = [=, buffers = workload.buffers](const ops::Call& call) {
    const ops::Views views{buffers, call};
    auto args = shared_args<lathe_causal_conv1d_args>(views);
    args.x = views(kX, {channels});
    args.out = views(kOut, {channels});
    args.weight = views(kWeight, {shape.width});
    args.bias = views(kBias);
    args.pool = views(kPool, {channels, shape.window()});
    args.silu = shape.silu;
    launch_conv(call.runtime, args, call.stream);
  };

  workload.expect = [=](const ops::InputReader& read) {
    const Values weight = read(kWeight, 0, channels * shape.width);
    const Values bias = read(kBias, 0, channels);
    std::vector<ops::Expectation> expected;
    for (std::int64_t n = 0; n < batch.sequences; ++n) {
      if (!batch.is_sampled(n)) continue;
      Values window = read(kPool, batch.read_slot(n) * state_size, state_size);
      for (std::int64_t t = 0; t < batch.length; ++t) {
        // The window fills up again within the tokens that are not passed over.
        const std::int64_t run = t % 509;
        if (run >= 8 && t + 8 < batch.length) continue;
        const std::int64_t first = (n * batch.length + t) * channels;
        Values out =
            reference_convolution(window, read(kX, first, channels), weight, bias, shape.silu != 0);
        if (t < 8 || (run >= 4 && run < 8) || t + 4 >= batch.length)
          expected.push_back({kOut, first, std::move(out)});
      }
      expected.push_back({kPool, batch.write_slot(n) * state_size, std::move(window)});
    }
    return expected;
  };
  return workload;
}

}  // namespace lathe::delta
