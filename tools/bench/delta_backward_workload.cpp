// The gradients of packed sequences of equal length, with raw gates, the L2 norm and no states.
// A_log and dt_bias are zero.
#include <cmath>
#include <map>

#include "ops/delta/backward.h"
#include "tools/bench/batch_workload.h"
#include "tools/bench/delta_reference.h"

namespace lathe::tools {
namespace {

using namespace delta;

// Each input is followed by its gradient.
enum : std::size_t {
  kBounds,
  kDout,
  kQueries,
  kKeys = 4,
  kValues = 6,
  kDecays = 8,
  kWrites = 10,
  kRates = 12,
  kBiases = 14
};
constexpr std::array<std::size_t, 5> kInputs{kQueries, kKeys, kValues, kDecays, kWrites};

struct Heads {
  std::int64_t count;
  std::int64_t width;
};

std::array<Heads, 5> heads_of(const RuleShape& shape) {
  return {{{shape.query_heads, shape.key_dim},
           {shape.key_heads, shape.key_dim},
           {shape.value_heads, shape.value_dim},
           {shape.heads(), shape.decays()},
           {shape.heads(), 1}}};
}

// Of the first key head of one sequence.
void expect_sequence(const RuleShape& shape, std::int64_t first, std::int64_t length,
                     const InputReader& read, std::vector<Expectation>& expected) {
  constexpr std::int64_t kSampled = 40;
  const std::array<Heads, 5> heads = heads_of(shape);
  std::array<std::map<std::int64_t, Values>, 5> gradients;  // by the head of the input
  for (int head = 0; head < shape.heads() / shape.key_heads; ++head) {
    const auto own_head = [&](int i) { return head / (shape.heads() / heads[i].count); };
    std::vector<RuleToken> tokens;
    std::vector<Values> douts;
    for (std::int64_t t = first; t < first + length; ++t) {
      const auto row = [&](int i) {
        return read(kInputs[i], (t * heads[i].count + own_head(i)) * heads[i].width,
                    heads[i].width);
      };
      tokens.push_back({row(0), row(1), row(2), row(3), row(4)[0]});
      for (double& value : tokens.back().alpha) value = 1 / (1 + std::exp(value));
      tokens.back().beta = 1 / (1 + std::exp(-tokens.back().beta));
      douts.push_back(read(kDout, (t * shape.heads() + head) * shape.value_dim, shape.value_dim));
    }
    std::vector<RuleToken> found = reference_gradients(tokens, douts, 1 / std::sqrt(shape.key_dim));
    for (std::size_t t = 0; t < found.size(); ++t) {
      for (std::size_t i = 0; i < found[t].alpha.size(); ++i)
        found[t].alpha[i] *= tokens[t].alpha[i] - 1;
      found[t].beta *= tokens[t].beta * (1 - tokens[t].beta);
    }
    for (int i = 0; i < 5; ++i) {
      Values& sums = gradients[i][own_head(i)];
      sums.resize(length * heads[i].width);
      auto sum = sums.begin();
      for (const RuleToken& token : found) {
        const std::array parts{token.q, token.k, token.v, token.alpha, Values{token.beta}};
        for (const double value : parts[i]) *sum++ += value;
      }
    }
  }
  for (int i = 0; i < 5; ++i) {
    const std::int64_t width = heads[i].width;
    for (const auto& [head, sums] : gradients[i]) {
      // One number alone may be near zero, and so far off in proportion.
      for (std::int64_t t = 1; t < length && width > 1; t += kSampled) {
        expected.push_back({kInputs[i] + 1, ((first + t) * heads[i].count + head) * width,
                            Values(sums.begin() + t * width, sums.begin() + (t + 1) * width), 1,
                            2 * kChunkedTolerance});
      }
    }
  }
}

}  // namespace

template <>
Workload workload_for<delta::Backward>(const ops::Problem& whole,
                                       const delta::BackwardProblem& problem) {
  const Lengths batch(problem.batch, true);
  const RuleShape shape = problem.shape;
  const std::array<Heads, 5> heads = heads_of(shape);
  Workload workload;
  workload.buffers = {counting(batch.sequences + 1, 0, batch.length),
                      {shape.out, batch.tokens() * shape.heads() * shape.value_dim}};
  const std::array<Buffer, 5> inputs{
      {{.dtype = shape.keys, .misalignment = problem.batch.aligned != 0 ? 0 : size_of(shape.keys)},
       {shape.keys},
       {shape.dtype},
       {DType::f32, 0, false, -4, 0.2},
       {DType::f32, 0, false, 0, 0.4}}};
  for (int i = 0; i < 5; ++i) {
    const std::int64_t count = batch.tokens() * heads[i].count * heads[i].width;
    workload.buffers.emplace_back(inputs[i]).count = count;
    workload.buffers.push_back({inputs[i].dtype, count, true});
  }
  for (const std::int64_t count : {shape.heads(), shape.heads() * shape.decays()}) {
    workload.buffers.push_back({DType::f32, count, false, 0, 0});
    workload.buffers.push_back({DType::f32, count, true});
  }
  for (const Buffer& buffer : workload.buffers)
    workload.least_bytes += buffer.count * size_of(buffer.dtype);
  workload.activations = {kDout, kDout};

  workload.call = [=](const Views& views) {
    lathe_gated_delta_backward_args args{};
    const std::array tensors{&args.q,  &args.dq, &args.k,  &args.dk,   &args.v,
                             &args.dv, &args.g,  &args.dg, &args.beta, &args.dbeta};
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const auto [count, width] = heads[i / 2];
      const bool has_width = i < 6 || (i < 8 && shape.channel_decay != 0);
      *tensors[i] = has_width ? views(kQueries + i, {count, width}) : views(kQueries + i, {count});
    }
    args.cu_seqlens = views(kBounds);
    args.dout = views(kDout, {shape.heads(), shape.value_dim});
    args.A_log = views(kRates);
    args.dA_log = views(kRates + 1);
    args.dt_bias = views(kBiases);
    args.ddt_bias = views(kBiases + 1);
    args.gate_form = LATHE_GATES_RAW;
    args.l2norm = 1;
    return Invocation(whole.op(), args).complete(whole, views);
  };

  workload.expect = [=](const InputReader& read) {
    std::vector<Expectation> expected;
    expect_sequence(shape, batch.tokens() - batch.length, batch.length, read, expected);
    return expected;
  };
  return workload;
}

}  // namespace lathe::tools
