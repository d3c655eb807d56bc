// The fused layer, with gates and weights of the sizes that Qwen3.5 has.
#include <cmath>

#include "ops/delta/layer.h"
#include "tools/bench/conv_reference.h"
#include "tools/bench/norm_reference.h"
#include "tools/bench/quant_workload.h"
#include "tools/bench/ring_workload.h"

namespace lathe::tools {
namespace {

using namespace delta;

enum : std::size_t {
  kWindows = kOwnBuffers,
  kX,
  kZ,
  kG,
  kBeta,
  kFilters,
  kBias,
  kALog,
  kNormWeight,
  kIsPrompt
};
constexpr double kEps = 1e-6;

// One sequence in float64, rounded where the separate ops round.
class Reference {
 public:
  Reference(const LayerConfig& config, const InputReader& read, std::int64_t slot,
            std::vector<Values> first_states)
      : config_(config),
        shape_(config.rule.shape),
        channels_(config.convolution().shape.channels),
        read_(read),
        window(read(kWindows, slot * window_size(), window_size())),
        states(std::move(first_states)) {}

  // All heads' results.
  Values step(std::int64_t token) {
    Values row = conv::reference_convolution(window, read_(kX, token * channels_, channels_),
                                             read_(kFilters, 0, channels_ * config_.options.width),
                                             read_(kBias, 0, channels_), true);
    for (double& value : row) value = round_to(shape_.dtype, value);
    Values results;
    for (std::int64_t head = 0; head < shape_.value_heads; ++head) {
      const Values y = normalised(rule_output(row, token, head), token * shape_.value_heads + head);
      results.insert(results.end(), y.begin(), y.end());
    }
    return results;
  }

  std::int64_t window_size() const { return channels_ * (config_.options.width - 1); }

 private:
  Values rule_output(const Values& row, std::int64_t token, std::int64_t head) {
    const auto part = [&](std::int64_t first, int size) {
      return Values(row.begin() + first, row.begin() + first + size);
    };
    const std::int64_t keys = config_.key_channels();
    const std::int64_t query = head / config_.family() * shape_.key_dim;
    const std::int64_t gate = token * shape_.value_heads + head;
    const double rate = std::exp(read_(kALog, head, 1)[0]);
    Values alpha = read_(kG, gate * shape_.decays(), shape_.decays());
    for (double& value : alpha) value = std::exp(-rate * std::log1p(std::exp(value)));
    const RuleToken given{part(query, shape_.key_dim), part(keys + query, shape_.key_dim),
                          part(2 * keys + head * shape_.value_dim, shape_.value_dim), alpha,
                          1 / (1 + std::exp(-read_(kBeta, gate, 1)[0]))};
    return reference_step(states[head], given, true, 1 / std::sqrt(shape_.key_dim));
  }

  Values normalised(Values out, std::int64_t row) const {
    for (double& value : out) value = round_to(shape_.dtype, value);
    norm::ForwardOptions options{};
    options.gate = norm::Gate::silu;
    const int size = shape_.value_dim;
    return reference_forward(
               options, shape_.dtype, kEps,
               {out, {}, read_(kZ, row * size, size), read_(kNormWeight, 0, size), {}})
        .y;
  }

  LayerConfig config_;
  RuleShape shape_;
  std::int64_t channels_;
  const InputReader& read_;

 public:
  Values window;
  std::vector<Values> states;
};

}  // namespace

template <>
Workload workload_for<Layer>(const ops::Problem& whole, const LayerProblem& problem) {
  const Lengths batch(problem.batch);
  const LayerShape shape = problem.shape;
  const LayerOptions options = problem.options;
  LayerConfig sizes{};
  sizes.rule.shape = shape.rule();
  sizes.options = options;
  const std::int64_t channels = sizes.convolution().shape.channels;
  const std::int64_t heads = shape.value_heads;
  const std::int64_t width = heads * shape.value_dim;
  const std::int64_t tokens = batch.tokens();
  Workload workload;
  workload.buffers = shared_buffers(batch, shape.state, width * shape.key_dim, shape.dtype, width);
  if (options.quant.is_on()) workload.buffers[kOut] = {};
  workload.buffers.insert(workload.buffers.end(),
                          {{options.window, 2 * batch.sequences * channels * (options.width - 1)},
                           {shape.dtype, tokens * channels},
                           {shape.dtype, tokens * width},
                           {shape.dtype, tokens * heads * shape.rule().decays()},
                           {shape.dtype, tokens * heads},
                           {options.conv_weight, channels * options.width, false, 0, 0.5},
                           {options.conv_bias, options.conv_bias == DType::none ? 0 : channels},
                           {DType::f32, heads, false, -3, 0.5},
                           {options.norm_weight, shape.value_dim, false, 1, 0.2},
                           {}});
  if (problem.prompts != 0 && problem.batch_invariant == 0)
    workload.buffers[kIsPrompt] = {.dtype = DType::u8, .count = batch.sequences, .pattern = {1}};
  for (const std::size_t slot : std::initializer_list<std::size_t>{kPool, kOut, kWindows, kX, kZ})
    workload.least_bytes += workload.buffers[slot].count * size_of(workload.buffers[slot].dtype);
  workload.activations = {kX, kZ};
  const QuantWorkload quantised(workload, options.quant, tokens, width);
  const RingWorkload ring(workload, shape.rule(), shape.record, batch, false);

  workload.call = [=](const Views& views) {
    auto args = shared_args<lathe_gated_delta_layer_args>(views);
    args.x = views(kX, {channels});
    args.z = views(kZ, {heads, shape.value_dim});
    args.g = shape.channel_decay != 0 ? views(kG, {heads, shape.key_dim}) : views(kG, {heads});
    args.beta = views(kBeta, {heads});
    args.out = views(kOut, {heads, shape.value_dim});
    args.conv_weight = views(kFilters, {options.width});
    args.conv_bias = views(kBias);
    args.A_log = views(kALog);
    args.norm_weight = views(kNormWeight);
    args.windows = views(kWindows, {channels, options.width - 1});
    args.pool = views(kPool, {heads, shape.value_dim, shape.key_dim});
    args.is_prompt = views(kIsPrompt);
    args.eps = kEps;
    quantised.give(args, views);
    ring.give(args, views);
    return Invocation(whole.op(), args).complete(whole, views);
  };

  workload.expect = [=](const InputReader& read) {
    // Where the convolution's result is one rounding off the reference's, a state's row follows.
    const double state_tolerance =
        problem.prompts != 0 ? kChunkedTolerance
                             : unit_roundoff(shape.dtype) / 8 + unit_roundoff(shape.state);
    std::vector<Expectation> expected;
    for (std::int64_t n = 0; n < batch.sequences; ++n) {
      if (!batch.is_sampled(n)) continue;
      std::vector<Values> states(heads);
      for (std::int64_t head = 0; head < heads; ++head)
        states[head] = ring.current_state(read, n, head);
      Reference reference(sizes, read, batch.read_slot(n), std::move(states));
      for (std::int64_t token = n * batch.length; token < (n + 1) * batch.length; ++token) {
        if (options.quant.is_on()) {
          quantised.expect(token, shape.dtype, reference.step(token), expected);
        } else {
          expected.push_back({kOut, token * width, reference.step(token), 1,
                              problem.prompts != 0 ? 2 * kChunkedTolerance : 0});
        }
      }
      const std::int64_t slot = batch.write_slot(n);
      expected.push_back({kWindows, slot * reference.window_size(), reference.window});
      for (std::int64_t head = 0; head < heads && ring.stores_after(n); ++head) {
        const Values& state = reference.states[head];
        expected.push_back(
            {kPool, (slot * heads + head) * std::ssize(state), state, 1, state_tolerance});
      }
    }
    return expected;
  };
  return workload;
}

}  // namespace lathe::tools
