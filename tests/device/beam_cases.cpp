#include "tests/device/beam_cases.h"

#include <cmath>
#include <numeric>

#include "tests/support/catch.h"

namespace lathe::test {
namespace {

using enum Array::Role;
using Path = beam::ReferenceSearch::Path;

constexpr int kPositions = 3;  // of the indirection table, beyond max_length

std::int64_t slot_words(const BeamCase& given) {
  std::size_t bytes = 0;
  require_ok(lathe_beam_slot_size(given.beams, given.max_length, &bytes));
  return static_cast<std::int64_t>(bytes / 4);
}

Array per_beam(const BeamCase& given, DType dtype) {
  return {dtype, {1, given.requests, given.beams}, output, {0, 1, 0}};
}

Array uploaded(DType dtype, const Values& values) {
  Array array(values.empty() ? DType::none : dtype, {1, 1, std::ssize(values)}, input);
  array.set_row(0, values);
  array.upload();
  return array;
}

// Among a thousand paths, some neighbours are too close for fp32 to order. Those take the kernel's
// order. Exact ties do not, since the rules settle them.
template <class HasPlace>
void follow_near_ties(std::vector<Path>& paths, const HasPlace& has_place) {
  for (std::size_t k = 1; k < paths.size(); ++k) {
    const double better = paths[k - 1].score;
    if (paths[k].score != better && are_close({paths[k].score}, {better}) &&
        has_place(paths[k], k - 1)) {
      std::swap(paths[k - 1], paths[k]);
    }
  }
}

}  // namespace

bool are_close(const Values& got, const Values& expected) {
  return std::ranges::equal(got, expected, [](double a, double b) {
    return a == b || (std::isfinite(b) && std::abs(a - b) <= 2e-6 * (1 + std::abs(b)));
  });
}

BeamRun::BeamRun(const BeamCase& wanted)
    : given(wanted),
      launch(
          [](const auto& args) { require_ok(lathe_beam_step(shared_context(), &args, nullptr)); }),
      state(DType::i32, {1, given.slots, slot_words(given)}, output, {0, 4, 0}),
      logits(given.logits.dtype, {given.requests, given.beams, given.logits.vocabulary}, input,
             given.logits.spacing),
      bias(given.logits.bias == beam::Bias::none ? DType::none : DType::f32,
           {1, 1, given.logits.vocabulary}, input, {given.logits.spacing.offset}),
      tokens(per_beam(given, given.index)),
      parents(per_beam(given, given.index)),
      log_probs(per_beam(given, DType::f32)),
      cums(per_beam(given, DType::f32)),
      done(DType::flag, {1, 1, given.requests}, output),
      indirection(DType::i32, {given.slots, given.beams, given.max_length + kPositions}, output),
      slots_(given.index, {1, 1, given.requests}, input),
      stop_(DType::flag, {1, 1, given.requests}, input),
      searches_(given.slots),
      prompt_lengths_(given.slots),
      table_(std::size_t{1} * given.slots * given.beams,
             Values(given.max_length + kPositions, -1)) {
  bias.fill(random_);
  for (const Array* array : {&state, &bias, &indirection}) array->upload();
}

template <class Args>
Args BeamRun::slot_args(const lathe_tensor& slots) const {
  Args args{};
  args.struct_size = sizeof(args);
  args.state = state.view(2);
  args.slots = slots;
  args.beams = given.beams;
  args.max_length = given.max_length;
  return args;
}

void BeamRun::reset(int slot, SearchOptions options, int prompt_length) {
  const Array slots = uploaded(given.index, {1.0 * slot});
  const Array ends = uploaded(given.index, {options.ends.begin(), options.ends.end()});
  const Array limit = uploaded(given.index, {1.0 * options.max_steps});
  const Array penalty = uploaded(DType::f32, {options.length_penalty});
  const Array stopping = uploaded(given.index, {1.0 * static_cast<int>(options.stopping)});
  const Array diversity = uploaded(DType::f32, {options.diversity_rate});
  const Array prompt = uploaded(given.index, {1.0 * prompt_length});
  auto args = slot_args<lathe_beam_reset_args>(slots.view(1));
  args.end_ids = ends.view(2);
  args.max_new_tokens = limit.view(1);
  args.length_penalty = penalty.view(1);
  args.early_stopping = stopping.view(1);
  args.diversity_rate = diversity.view(1);
  args.prompt_lengths = prompt.view(1);
  args.without_pool = !options.pooled;
  args.indirection = indirection.view();
  // A caller from before the field existed passes a shorter struct.
  if (!clears_table) args.struct_size = offsetof(lathe_beam_reset_args, indirection);
  require_ok(lathe_beam_reset(shared_context(), &args, nullptr));
  state.download();
  if (slot < 0 || slot >= given.slots) return;
  for (int beam = 0; clears_table && beam < given.beams; ++beam)
    std::ranges::fill(table_[slot * given.beams + beam], 0);
  options.beams = given.beams;
  options.max_steps = std::clamp(options.max_steps, 1, given.max_length);
  searches_[slot] = beam::ReferenceSearch{options};
  prompt_lengths_[slot] = prompt_length;
}

lathe_beam_step_args BeamRun::step_args() {
  auto args = slot_args<lathe_beam_step_args>(slots_.view(1));
  args.logits = logits.view();
  args.bias = bias.view(1);
  args.bias_place = given.logits.bias == beam::Bias::after;
  args.stop = stop_.view(1);
  args.tokens = tokens.view(2);
  args.parents = parents.view(2);
  args.log_probs = log_probs.view(2);
  args.cum_log_probs = cums.view(2);
  args.done = done.view(1);
  args.indirection = indirection.view();
  args.config = given.logits.config.empty() ? nullptr : given.logits.config.c_str();
  require_ok(
      lathe_beam_step_workspace_size(shared_context(), &args, 0, nullptr, &args.workspace_bytes));
  if (!workspace_)
    workspace_.emplace(DType::f32, Shape{1, 1, static_cast<std::int64_t>(args.workspace_bytes / 4)},
                       output);
  workspace_->upload();
  args.workspace = workspace_->view().data;
  return args;
}

beam::ReferenceSearch* BeamRun::search_in(int slot) {
  return slot >= 0 && slot < given.slots && searches_[slot] ? &*searches_[slot] : nullptr;
}

void BeamRun::step(const std::vector<int>& slots, bool one_row, const Values& stop) {
  std::normal_distribution<double> normal(0, 3);
  std::vector<bool> were_done;
  for (int request = 0; request < given.requests; ++request) {
    beam::ReferenceSearch* search = search_in(slots.at(request));
    std::vector<Values> rows;
    for (int k = 0; k < (one_row ? 1 : given.beams); ++k) {
      Values row(given.logits.vocabulary);
      for (double& logit : row) logit = normal(random_);
      if (given.logits.shape)
        given.logits.shape(row, request, k, search != nullptr ? search->steps : 0);
      logits.set_row(request * given.beams + k, row);
      rows.push_back(beam::reference_log_probs(logits.given(request * given.beams + k),
                                               bias.given(0), given.logits.bias));
    }
    were_done.push_back(search == nullptr || search->done);
    if (search != nullptr) search->step(rows, !stop.empty() && stop[request] != 0);
  }
  slots_.set_row(0, {slots.begin(), slots.end()});
  stop_.set_row(0, stop.empty() ? Values(given.requests) : stop);
  for (const Array* array : {&logits, &slots_, &stop_, &tokens, &parents, &log_probs, &cums, &done})
    array->upload();
  lathe_beam_step_args args = step_args();
  if (one_row) args.logits.shape[1] = 1;
  set_reverse(random_() % 2 == 0);
  launch(args);
  set_reverse(false);
  for (Array* array :
       {&state, &tokens, &parents, &log_probs, &cums, &done, &indirection, &*workspace_})
    array->download();
  for (int request = 0; request < given.requests; ++request)
    check_step(request, slots[request], were_done[request]);
  for (int row = 0; row < std::ssize(table_); ++row)
    REQUIRE(indirection.result(row) == table_[row]);
}

void BeamRun::check_step(int request, int slot, bool was_done) {
  Values next(given.beams);
  Values from(given.beams);
  Values last(given.beams, -HUGE_VAL);
  Values sums = last;
  std::iota(from.begin(), from.end(), 0);
  beam::ReferenceSearch* search = was_done ? nullptr : search_in(slot);
  if (search != nullptr) {
    follow_near_ties(search->beams, [&](const Path& path, std::size_t k) {
      return path.parent == parents.result(request)[k] &&
             path.tokens.back() == tokens.result(request)[k];
    });
  }
  for (std::size_t k = 0; search != nullptr && k < search->beams.size(); ++k) {
    const Path& path = search->beams[k];
    next[k] = path.tokens.back();
    from[k] = path.parent;
    last[k] = std::ssize(path.tokens) == search->steps ? path.log_probs.back() : 0;
    sums[k] = path.cum;
  }
  // A margin below fp32's step would explain a difference.
  const double margin = search != nullptr ? search->margin : 1;
  const int steps = search != nullptr ? search->steps : 0;
  CAPTURE(request, slot, steps, margin, last, log_probs.result(request), sums,
          cums.result(request));
  REQUIRE(tokens.result(request) == next);
  REQUIRE(parents.result(request) == from);
  REQUIRE(are_close(log_probs.result(request), last));
  REQUIRE(are_close(cums.result(request), sums));
  REQUIRE(done.result(0)[request] == (search == nullptr || search->done ? 1 : 0));
  if (search == nullptr) return;

  Values* rows = &table_[std::size_t{1} * slot * given.beams];
  const std::vector<Values> old(rows, rows + given.beams);
  const std::size_t newest = prompt_lengths_[slot] + steps - 1;
  for (int k = 0; k < given.beams; ++k) {
    for (std::size_t t = prompt_lengths_[slot]; t <= newest && t < rows[k].size(); ++t)
      rows[k][t] = t == newest ? k : old[static_cast<int>(from[k])][t];
  }
}

void BeamRun::check_results(const std::vector<int>& slots) {
  constexpr int kPad = -7;
  const auto n = std::ssize(slots);
  const Array chosen = uploaded(given.index, {slots.begin(), slots.end()});
  Array words(given.index, {n, given.beams, given.max_length}, output);
  Array word_log_probs(DType::f32, {n, given.beams, given.max_length}, output);
  Array lengths(given.index, {1, n, given.beams}, output);
  Array scores(DType::f32, {1, n, given.beams}, output);
  Array sums(DType::f32, {1, n, given.beams}, output);
  Array counts(given.index, {1, 1, n}, output);
  const auto outputs = {&words, &word_log_probs, &lengths, &scores, &sums, &counts};
  for (const Array* array : outputs) array->upload();
  auto args = slot_args<lathe_beam_finalize_args>(chosen.view(1));
  args.tokens = words.view();
  args.log_probs = word_log_probs.view();
  args.lengths = lengths.view(2);
  args.scores = scores.view(2);
  args.cum_log_probs = sums.view(2);
  args.counts = counts.view(1);
  args.pad_id = kPad;
  require_ok(lathe_beam_finalize(shared_context(), &args, nullptr));
  for (Array* array : outputs) array->download();

  for (int request = 0; request < n; ++request) {
    const beam::ReferenceSearch* search = search_in(slots[request]);
    std::vector<Path> pool = search != nullptr ? search->pool : std::vector<Path>{};
    REQUIRE(counts.result(0)[request] == static_cast<double>(pool.size()));
    follow_near_ties(pool, [&](const Path& path, std::size_t k) {
      const Values got = words.result(request * given.beams + static_cast<int>(k));
      return std::equal(path.tokens.begin(), path.tokens.end(), got.begin());
    });
    pool.resize(given.beams, Path{{}, {}, -HUGE_VAL, -HUGE_VAL});
    for (int k = 0; k < given.beams; ++k) {
      CAPTURE(request, k);
      Values expected(pool[k].tokens.begin(), pool[k].tokens.end());
      REQUIRE(lengths.result(request)[k] == static_cast<double>(expected.size()));
      expected.resize(given.max_length, kPad);
      pool[k].log_probs.resize(given.max_length);
      REQUIRE(words.result(request * given.beams + k) == expected);
      REQUIRE(are_close(word_log_probs.result(request * given.beams + k), pool[k].log_probs));
      REQUIRE(are_close({scores.result(request)[k], sums.result(request)[k]},
                        {pool[k].score, pool[k].cum}));
    }
  }
}

void BeamRun::run_to_the_end() {
  std::vector<int> slots(given.requests);
  std::iota(slots.rbegin(), slots.rend(), 0);
  step(slots, true);
  while (!std::ranges::all_of(slots, [&](int slot) { return search(slot).done; })) step(slots);
  const std::string before = state.result_bytes();
  step(slots);
  const bool unchanged = state.result_bytes() == before;
  CHECK(unchanged);
  check_results(slots);
}

}  // namespace lathe::test
