#include "ops/conv/conv.h"
#include "tools/bench/batch_workload.h"
#include "tools/bench/conv_reference.h"

namespace lathe::tools {

using namespace conv;

template <>
Workload workload_for<Conv>(const ops::Problem& whole, const ConvProblem& problem) {
  enum : std::size_t { kX = kOwnBuffers, kWeight, kBias };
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
  workload.least_bytes = 2 * (batch.tokens() * channels * size_of(shape.dtype) +
                              batch.sequences * state_size * size_of(shape.state));

  workload.call = [=](const Views& views) {
    auto args = shared_args<lathe_causal_conv1d_args>(views);
    args.x = views(kX, {channels});
    args.out = views(kOut, {channels});
    args.weight = views(kWeight, {shape.width});
    args.bias = views(kBias);
    args.pool = views(kPool, {channels, shape.window()});
    return Invocation(whole.op(), args).complete(whole, views);
  };

  workload.expect = [=](const InputReader& read) {
    const Values weight = read(kWeight, 0, channels * shape.width);
    const Values bias = read(kBias, 0, channels);
    std::vector<Expectation> expected;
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

}  // namespace lathe::tools
