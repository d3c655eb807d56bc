#include "tests/device/delta_cases.h"

#include <bit>
#include <cmath>

#include "base/dtype.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"
#include "tools/bench/conv_reference.h"
#include "tools/bench/delta_reference.h"

namespace lathe::test {
namespace {

using Role = Array::Role;

// One rounding to the dtype, and a little for sums in fp32.
double rounding_tolerance(DType dtype) {
  return unit_roundoff(dtype) + 64 * unit_roundoff(DType::f32);
}

template <class Draw>
void fill_with(Array& array, std::int64_t rows, std::int64_t width, const Draw& draw) {
  Values values(width);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (double& value : values) value = draw();
    array.set_row(row, values);
  }
}

void transpose(const Array& from, Values (Array::*read)(std::int64_t) const, Array& to) {
  const std::int64_t rows = from.view().shape[0];
  Table columns(to.view().shape[0], Values(rows));
  for (std::int64_t row = 0; row < rows; ++row) {
    const Values values = (from.*read)(row);
    for (std::size_t i = 0; i < values.size(); ++i) columns[i][row] = values[i];
  }
  for (std::int64_t i = 0; i < std::ssize(columns); ++i) to.set_row(i, columns[i]);
}

std::int64_t state_size(const delta::RuleShape& shape) {
  return std::int64_t{shape.heads()} * shape.value_dim * shape.key_dim;
}

}  // namespace

RuleRun::RuleRun(const RuleCase& wanted)
    : given(wanted),
      sequences(given.sequencing, given.shape.state, state_size(given.shape), random_,
                given.size / 4),
      q(given.shape.keys, {sequences.total(), given.shape.query_heads, given.shape.key_dim},
        Role::input, given.spacing),
      k(given.shape.keys, {sequences.total(), given.shape.key_heads, given.shape.key_dim},
        Role::input, given.spacing),
      v(given.shape.dtype, {sequences.total(), given.shape.value_heads, given.shape.value_dim},
        Role::input, given.spacing),
      out(given.shape.out, {sequences.total(), given.shape.heads(), given.shape.value_dim},
          Role::output, given.spacing),
      g(given.g, {sequences.total(), 1, given.shape.heads()}, Role::input, {1, 0, 3}),
      beta(given.beta, {sequences.total(), 1, given.shape.heads()}, Role::input, {1, 0, 1}),
      a_log(given.form == LATHE_GATES_RAW ? given.parameters : DType::none,
            {1, 1, given.shape.heads()}, Role::input),
      dt_bias(given.dt_bias ? a_log.dtype() : DType::none, {1, 1, given.shape.heads()},
              Role::input),
      checkpoints(
          given.checkpoint_interval > 0 && given.checkpoint_indices.empty() ? given.shape.state
                                                                            : DType::none,
          {given.checkpoint_starts.empty() ? 0 : static_cast<int>(given.checkpoint_starts.back()),
           1, state_size(given.shape)},
          Role::output),
      checkpoint_starts_(given.sequencing.index, given.checkpoint_starts),
      checkpoint_indices_(given.sequencing.index, given.checkpoint_indices) {
  const delta::RuleShape& shape = given.shape;
  q.fill(random_);
  k.fill(random_, 0, given.l2norm ? 1 : 0.9 / std::sqrt(shape.key_dim));
  v.fill(random_, 0, given.size);
  a_log.fill(random_, std::log(given.decay), 0.5);
  dt_bias.fill(random_);
  if (given.form == LATHE_GATES_RAW) {
    g.fill(random_, 0, 2);
    beta.fill(random_);
  } else {
    std::uniform_real_distribution<> uniform;
    fill_with(g, sequences.total(), shape.heads(), [&] {
      const double log = -2 * given.decay * uniform(random_);
      return given.form == LATHE_GATES_LINEAR ? std::exp(log) : log;
    });
    fill_with(beta, sequences.total(), shape.heads(), [&] { return uniform(random_); });
  }
  // Nothing may leak from what is not a real token.
  std::vector<bool> real(sequences.total());
  for (int n = 0; n < sequences.count(); ++n) {
    std::fill_n(real.begin() + sequences.first(n), given.sequencing.lengths[n],
                !sequences.is_padding(n));
  }
  for (Array* input : {&q, &k, &v, &g, &beta}) {
    const lathe_tensor view = input->view();
    for (std::int64_t row = 0; row < view.shape[0] * view.shape[1]; ++row) {
      if (!real[row / view.shape[1]]) input->set_row(row, Values(view.shape[2], NAN));
    }
  }
}

lathe_gated_delta_args RuleRun::args() {
  const delta::RuleShape& shape = given.shape;
  lathe_gated_delta_args args{};
  sequences.describe(args, {shape.heads(), shape.value_dim, shape.key_dim});
  args.q = sequences.tokens(q, 2);
  args.k = sequences.tokens(k, 2);
  args.v = sequences.tokens(v, 2);
  args.out = sequences.tokens(out, 2);
  args.g = sequences.tokens(g, 1);
  args.beta = sequences.tokens(beta, 1);
  args.A_log = a_log.view(1);
  args.dt_bias = dt_bias.view(1);
  args.gate_form = given.form;
  args.double_beta = given.double_beta;
  args.l2norm = given.l2norm;
  args.head_map = given.cyclic ? LATHE_HEADS_CYCLIC : LATHE_HEADS_GROUPED;
  args.scale = given.scale;
  args.config = config.empty() ? nullptr : config.c_str();
  args.checkpoint_interval = given.checkpoint_interval;
  args.checkpoint_cu_starts = checkpoint_starts_.view();
  args.checkpoint_indices = checkpoint_indices_.view();
  args.checkpoints =
      SequenceData::shaped(checkpoints, {shape.heads(), shape.value_dim, shape.key_dim});
  args.batch_invariant = given.batch_invariant;
  if (given.prefill) {
    require_ok(lathe_gated_delta_prefill_workspace_size(shared_context(), &args, 0, nullptr,
                                                        &args.workspace_bytes));
    if (!workspace_ ||
        4 * workspace_->view().shape[2] != static_cast<std::int64_t>(args.workspace_bytes))
      workspace_.emplace(DType::f32,
                         Shape{1, 1, static_cast<std::int64_t>(args.workspace_bytes / 4)},
                         Role::output);
    args.workspace = workspace_->view().data;
  }
  return args;
}

void RuleRun::upload() {
  sequences.upload();
  for (const Array* array : {&q, &k, &v, &out, &g, &beta, &a_log, &dt_bias, &checkpoints})
    array->upload();
}

void RuleRun::launch() {
  const lathe_gated_delta_args call = args();
  if (workspace_) workspace_->upload();
  require_ok((given.prefill ? lathe_gated_delta_prefill : lathe_gated_delta_decode)(
      shared_context(), &call, nullptr));
  if (workspace_) workspace_->download();
}

int RuleRun::listed_segments() const {
  const auto first = static_cast<float>(workspace_.value().result(0)[0]);
  return std::bit_cast<int>(first);
}

double RuleRun::tolerance(DType stored) const {
  const delta::RuleShape& shape = given.shape;
  const bool is_chunked = given.prefill && kHalves.holds(shape.dtype) &&
                          kHalves.holds(shape.keys) && kHalves.holds(shape.out);
  return is_chunked ? delta::kChunkedTolerance : rounding_tolerance(stored);
}

void RuleRun::run_reference(int n, Values& outputs, std::map<int, Values>& states,
                            std::map<int, Values>& points) const {
  const delta::RuleShape& shape = given.shape;
  const int heads = shape.heads();
  const std::int64_t size = state_size(shape) / heads;
  Values state = sequences.start_of(n);
  for (int t = 0; t < given.sequencing.lengths[n]; ++t) {
    const int token = sequences.first(n) + t;
    for (int h = 0; h < heads; ++h) {
      const auto row = [&](const Array& array, int count) {
        return array.given(std::int64_t{token} * count +
                           (given.cyclic ? h % count : h / (heads / count)));
      };
      const auto gate = [&](const Array& array, double absent) {
        return array.dtype() == DType::none ? absent : array.given(token)[h];
      };
      double alpha = given.form == LATHE_GATES_LINEAR ? gate(g, 1) : std::exp(gate(g, 0));
      double strength = gate(beta, 1);
      if (given.form == LATHE_GATES_RAW) {
        const double a = gate(g, 0) + gate(dt_bias, 0);
        alpha = std::exp(-std::exp(gate(a_log, 0)) * std::log1p(std::exp(a)));
        if (beta.dtype() != DType::none)
          strength = (given.double_beta ? 2 : 1) / (1 + std::exp(-strength));
      }
      Values own(state.begin() + h * size, state.begin() + (h + 1) * size);
      const Values result = delta::reference_step(
          own,
          {row(q, shape.query_heads),
           row(k, shape.key_heads),
           row(v, shape.value_heads),
           {alpha},
           strength},
          given.l2norm, given.scale == 0 ? 1 / std::sqrt(shape.key_dim) : given.scale);
      std::copy(own.begin(), own.end(), state.begin() + h * size);
      outputs.insert(outputs.end(), result.begin(), result.end());
    }
    if (sequences.per_token()) states[sequences.write_slot(n, t)] = state;
    if (given.checkpoint_interval == 0 || (t + 1) % given.checkpoint_interval != 0) continue;
    const int row = static_cast<int>(given.checkpoint_starts[n]) + t / given.checkpoint_interval;
    if (row >= given.checkpoint_starts[n + 1]) continue;
    (given.checkpoint_indices.empty() ? points[row]
                                      : states[sequences.valid(given.checkpoint_indices[row])]) =
        state;
  }
  if (!sequences.per_token()) states[sequences.write_slot(n, 0)] = state;
}

void RuleRun::check() {
  std::vector<Values> outputs(sequences.count());
  std::map<int, Values> states;
  std::map<int, Values> points;
  for (int n = 0; n < sequences.count(); ++n) {
    if (!sequences.is_padding(n)) run_reference(n, outputs[n], states, points);
  }
  sequences.check_outputs(out, given.shape.heads(), outputs, tolerance(given.shape.out));
  sequences.check_states(states, tolerance(given.shape.state));
  checkpoints.download();
  for (int row = 0; row < checkpoints.view().shape[0]; ++row) {
    CAPTURE(row);
    const Values got = checkpoints.result(row);
    CHECK((points.contains(row) ? relative_error(got, points[row]) <= tolerance(given.shape.state)
                                : std::isnan(got[0])));
  }
}

void RuleRun::run_and_check() {
  CAPTURE(given.config, given.shape.key_dim, given.shape.value_dim, name_of(given.shape.dtype),
          name_of(given.shape.state));
  upload();
  launch();
  check();
  const std::string first = out.result_bytes() + sequences.destination.result_bytes();
  set_reverse(true);
  upload();
  launch();
  set_reverse(false);
  out.download();
  sequences.destination.download();
  const bool repeats = first == out.result_bytes() + sequences.destination.result_bytes();
  CHECK(repeats);
}

RuleCase prefill(const delta::RuleShape& shape, const Sequencing& layout) {
  return {.shape = shape, .sequencing = layout, .prefill = true, .decay = 0.005};
}

std::vector<std::string> prefill_paths() {
  std::vector<std::string> paths{"wgmma=0,groups=1,split=1,prepared=1",
                                 "wgmma=0,groups=1,split=1,prepared=0"};
  if (current_device().architecture->has_warp_groups())
    paths.insert(paths.begin(), {"groups=2,split=1,prepared=1", "groups=2,split=2,prepared=0"});
  return paths;
}

ConvRun::ConvRun(const ConvCase& wanted)
    : given(wanted),
      columns_(std::max(given.columns, given.shape.window())),
      sequences(given.sequencing, given.shape.state, std::int64_t{given.shape.channels} * columns_,
                random_),
      x(given.shape.dtype, {sequences.total(), 1, given.shape.channels}, Role::input,
        given.spacing),
      out(given.shape.dtype, {sequences.total(), 1, given.shape.channels}, Role::output,
          given.spacing),
      weight(given.shape.weight, {1, given.shape.channels, given.shape.width}, Role::input),
      bias(given.shape.bias, {1, 1, given.shape.channels}, Role::input),
      x_by_channel_(by_channel(Role::input, given.spacing)),
      out_by_channel_(by_channel(Role::output, given.out_spacing)) {
  weight.fill(random_, 0, 0.5);
  bias.fill(random_);
  // All other tokens stay NaN.
  std::normal_distribution<> normal;
  Values values(given.shape.channels);
  for (int n = 0; n < sequences.count(); ++n) {
    for (int t = 0; t < given.sequencing.lengths[n] && !sequences.is_padding(n); ++t) {
      for (double& value : values) value = normal(random_);
      x.set_row(sequences.first(n) + t, values);
    }
  }
  if (given.shape.channels_first != 0) transpose(x, &Array::given, x_by_channel_);
}

Array ConvRun::by_channel(Array::Role role, Spacing spacing) const {
  const DType dtype = given.shape.channels_first != 0 ? given.shape.dtype : DType::none;
  return {dtype, {given.shape.channels, 1, sequences.total()}, role, spacing};
}

lathe_tensor ConvRun::view_of(const Array& by_token, const Array& by_channel) const {
  lathe_tensor view = sequences.tokens(by_token, 1);
  if (given.shape.channels_first == 0) return view;
  for (int axis = 0; axis + 1 < view.rank; ++axis) view.strides[axis] /= by_token.view().strides[0];
  view.strides[view.rank - 1] = by_channel.view().strides[0];
  view.data = by_channel.view().data;
  return view;
}

lathe_causal_conv1d_args ConvRun::args() const {
  lathe_causal_conv1d_args args{};
  sequences.describe(args, {given.shape.channels, columns_});
  for (lathe_tensor* state : {&args.pool, &args.initial_state, &args.final_state}) {
    if (!given.channels_last || state->rank == 0) continue;
    state->strides[1] = 1;
    state->strides[2] = given.shape.channels;
  }
  args.x = view_of(x, x_by_channel_);
  args.out = view_of(out, out_by_channel_);
  args.weight = weight.view(2);
  args.bias = bias.view(1);
  args.silu = given.shape.silu;
  args.checkpoint_offsets = checkpoint_offsets_.view();
  args.checkpoint_indices = checkpoint_indices_.view();
  args.config = given.config.empty() ? nullptr : given.config.c_str();
  return args;
}

void ConvRun::upload() const {
  sequences.upload();
  for (const Array* array : {&x, &out, &weight, &bias, &x_by_channel_, &out_by_channel_})
    array->upload();
}

void ConvRun::check() {
  if (given.shape.channels_first != 0) {
    out_by_channel_.download();
    transpose(out_by_channel_, &Array::result, out);
    out.upload();
  }
  const int channels = given.shape.channels;
  const int kept = given.shape.window();
  const bool rolls = !given.sequencing.accepted.empty() && !sequences.per_token();
  Values filters;
  for (int c = 0; c < channels; ++c) {
    for (const double value : weight.given(c)) filters.push_back(value);
  }
  const auto place = [&](int i, int first_column) {
    const int column = first_column + i % kept;
    return given.channels_last ? column * channels + i / kept : i / kept * columns_ + column;
  };
  std::vector<Values> outputs(sequences.count());
  std::map<int, Values> states;
  for (int n = 0; n < sequences.count(); ++n) {
    if (sequences.is_padding(n)) continue;
    const Values start = sequences.start_of(n);
    Values window(static_cast<std::size_t>(channels) * kept);
    for (int i = 0; i < std::ssize(window); ++i)
      window[i] = start[place(i, rolls ? sequences.draft(n) : 0)];
    const auto store = [&](int slot, int first_column) {
      if (slot < 0 || first_column + kept > columns_) return;
      Values& stored = states.try_emplace(slot, sequences.destination.given(slot)).first->second;
      for (int i = 0; i < std::ssize(window); ++i)
        stored[place(i, first_column)] = round_to(given.shape.state, window[i]);
    };
    for (int t = 0; t < given.sequencing.lengths[n]; ++t) {
      const Values result = conv::reference_convolution(
          window, x.given(sequences.first(n) + t), filters, bias.given(0), given.shape.silu != 0);
      outputs[n].insert(outputs[n].end(), result.begin(), result.end());
      if (rolls) store(sequences.write_slot(n, 0), t);
      if (!given.checkpoint_offsets.empty() && given.checkpoint_offsets[n] == t + 1 && t % 64 == 63)
        store(sequences.valid(given.checkpoint_indices[n]), 0);
      if (sequences.per_token()) store(sequences.write_slot(n, t), 0);
    }
    if (!rolls && !sequences.per_token()) store(sequences.write_slot(n, 0), 0);
  }
  sequences.check_outputs(out, 1, outputs, rounding_tolerance(given.shape.dtype));
  sequences.check_states(states, 0);
}

void ConvRun::run_and_check() {
  CAPTURE(given.config, given.shape.channels, given.shape.width, name_of(given.shape.dtype));
  const lathe_causal_conv1d_args call = args();
  for (const bool reverse : {true, false}) {
    set_reverse(reverse);
    upload();
    require_ok(lathe_causal_conv1d(shared_context(), &call, nullptr));
    check();
  }
}

}  // namespace lathe::test
