#include "ops/conv/conv.h"
#include "tools/bench/batch_workload.h"
#include "tools/bench/conv_reference.h"

namespace lathe::tools {

using namespace conv;

template <>
Workload workload_for<Conv>(const ops::Problem& whole, const ConvProblem& problem) {
  enum : std::size_t { kX = kOwnBuffers, kWeight, kBias };
  constexpr std::int64_t kSampled = 8;  // neighbouring tokens, and no fewer than a window has
  const Lengths batch(problem.batch);
  const ConvShape shape = problem.shape;
  const std::int64_t channels = shape.channels;
  const std::int64_t state_size = channels * shape.window();
  Workload workload;
  workload.buffers = shared_buffers(batch, shape.state, state_size, shape.dtype, channels);
  workload.buffers.insert(workload.buffers.end(),
                          {{shape.dtype, batch.tokens() * channels, false, 0, 1,
                            problem.batch.aligned != 0 ? 0 : size_of(shape.dtype)},
                           {shape.weight, channels * shape.width, false, 0, 0.5},
                           {shape.bias, shape.bias == DType::none ? 0 : channels}});
  workload.activations = {kX, kX};
  workload.least_bytes = 2 * (batch.tokens() * channels * size_of(shape.dtype) +
                              batch.sequences * state_size * size_of(shape.state));

  workload.call = [=](const Views& views) {
    auto args = shared_args<lathe_causal_conv1d_args>(views);
    args.x = views(kX, {channels});
    args.out = views(kOut, {channels});
    if (shape.channels_first != 0) {
      args.x.strides[0] = args.out.strides[0] = 1;
      args.x.strides[1] = args.out.strides[1] = batch.tokens();
    }
    args.weight = views(kWeight, {shape.width});
    args.bias = views(kBias);
    args.pool = views(kPool, {channels, shape.window()});
    return Invocation(whole.op(), args).complete(whole, views);
  };

  workload.expect = [=](const InputReader& read) {
    const Values weight = read(kWeight, 0, channels * shape.width);
    const Values bias = read(kBias, 0, channels);
    const Values all =
        shape.channels_first != 0 ? read(kX, 0, batch.tokens() * channels) : Values();
    const auto read_token = [&](std::int64_t token) {
      if (all.empty()) return read(kX, token * channels, channels);
      Values values(channels);
      for (std::int64_t c = 0; c < channels; ++c) values[c] = all[c * batch.tokens() + token];
      return values;
    };
    std::vector<Expectation> expected;
    for (std::int64_t n = 0; n < batch.sequences; ++n) {
      if (!batch.is_sampled(n)) continue;
      Values window = read(kPool, batch.read_slot(n) * state_size, state_size);
      for (std::int64_t t = 0; t < batch.length; ++t) {
        // The window fills up again within the tokens that are not passed over.
        const std::int64_t run = t % 509;
        if (run >= 2 * kSampled && t + 2 * kSampled < batch.length) continue;
        const std::int64_t token = n * batch.length + t;
        const Values out =
            reference_convolution(window, read_token(token), weight, bias, shape.silu != 0);
        if (t >= kSampled && (run < kSampled || run >= 2 * kSampled) && t + kSampled < batch.length)
          continue;
        if (shape.channels_first == 0) {
          expected.push_back({kOut, token * channels, out});
        } else {
          for (std::int64_t c = 0; c < channels; c += channels / 16 + 1)
            expected.push_back({kOut, c * batch.tokens() + token, {out[c]}});
        }
      }
      expected.push_back({kPool, batch.write_slot(n) * state_size, std::move(window)});
    }
    return expected;
  };
  return workload;
}

}  // namespace lathe::tools
