// A second pool for drafts, and one checkpoint for each sequence. Each case is checked by the
// reference of a call that says the same with one pool, or with a table of checkpoints.
#include "base/dtype.h"
#include "tests/device/delta_cases.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;

namespace {

lathe_tensor slots_of(lathe_tensor pool, int first, int count) {
  pool.data = static_cast<char*>(pool.data) +
              first * pool.strides[0] * size_of(static_cast<DType>(pool.dtype));
  pool.shape[0] = count;
  return pool;
}

lathe_tensor with_drafts_axis(const lathe_tensor& pool, int drafts) {
  lathe_tensor split = pool;
  std::copy_n(pool.shape, split.rank, split.shape + 1);
  std::copy_n(pool.strides, split.rank++, split.strides + 1);
  split.shape[0] /= drafts;
  split.shape[1] = drafts;
  split.strides[0] *= drafts;
  return split;
}

// Of 11 slots, the last two are live. The third sequence is padding, the fourth has no slot for its
// drafts, and the first has more tokens than drafts.
const Sequencing kDrafts{{4, 2, 3, 3},
                         Axes::packed,
                         States::pool,
                         0,
                         11,
                         {{10}, {9}, {-1}, {9}},
                         {{6, 7, 8}, {0, 1, 2}, {3, 4, 5}, {-1, -1, -1}}};

struct SecondPool {
  Indices live{DType::i32, Values{1, 0, -1, 0}};
  Indices rows{DType::i64, Values{2, 0, 1, 3}};

  template <class Args>
  Args applied(Args args) const {
    args.draft_pool = with_drafts_axis(slots_of(args.pool, 0, 9), 3);
    args.pool = slots_of(args.pool, 9, 2);
    args.indices = live.view();
    args.write_indices = rows.view();
    return args;
  }
};

const Sequencing kPrompts{{200, 128, 100, 70, 130, 64},
                          Axes::packed,
                          States::pool,
                          2,
                          12,
                          {{1}, {2}, {3}, {4}, {0}, {5}},
                          {},
                          {},
                          {1, 0, 1, 1, 1, 1},
                          1};
// Only the first two count. The others are past the end, uneven, of padding and for no slot.
const Values kOffsets{128, 128, 128, 65, 64, 64};
const Values kCheckpointSlots{11, 10, 9, 8, 7, 0};

}  // namespace

TEST_CASE("decode: drafts' states go to a second pool", "[decode]") {
  RuleRun run({.sequencing = kDrafts});
  const SecondPool pool;
  const lathe_gated_delta_args args = pool.applied(run.args());
  run.upload();
  require_ok(lathe_gated_delta_decode(shared_context(), &args, nullptr));
  run.check();
}

TEST_CASE("conv: drafts' windows go to a second pool", "[conv]") {
  ConvRun run({.sequencing = kDrafts, .channels_last = GENERATE(false, true)});
  const SecondPool pool;
  const lathe_causal_conv1d_args args = pool.applied(run.args());
  run.upload();
  require_ok(lathe_causal_conv1d(shared_context(), &args, nullptr));
  run.check();
}

TEST_CASE("conv: drafts' windows go to one long window of a second pool", "[conv]") {
  ConvRun run(
      {.sequencing = {{4, 2}, Axes::packed, States::pool, 0, 5, {{4}, {3}}, {{2}, {0}}, {1, 1}},
       .columns = 5});
  const Indices live(DType::i32, Values{1, 0});
  lathe_causal_conv1d_args args = run.args();
  args.draft_pool = slots_of(args.pool, 0, 3);
  args.pool = slots_of(args.pool, 3, 2);
  args.pool.shape[2] = 3;
  args.indices = live.view();
  args.accepted = {};
  run.upload();
  require_ok(lathe_causal_conv1d(shared_context(), &args, nullptr));
  run.check();
}

TEST_CASE("delta: each sequence has a checkpoint at an offset of its own", "[prefill]") {
  RuleCase given = prefill(kSmall, kPrompts);
  given.prefill = GENERATE(false, true);
  given.checkpoint_interval = 128;
  given.checkpoint_starts = {0, 1, 2, 2, 2, 2, 2};
  given.checkpoint_indices = {11, 10};
  RuleRun run(given);
  const Indices offsets(DType::i64, kOffsets);
  const Indices slots(DType::i32, kCheckpointSlots);
  lathe_gated_delta_args args = run.args();
  args.checkpoint_interval = 0;
  args.checkpoint_cu_starts = {};
  args.checkpoint_offsets = offsets.view();
  args.checkpoint_indices = slots.view();
  run.upload();
  require_ok((given.prefill ? lathe_gated_delta_prefill : lathe_gated_delta_decode)(
      shared_context(), &args, nullptr));
  run.check();
}

TEST_CASE("conv: each sequence has a checkpoint at an offset of its own", "[conv]") {
  ConvRun({.sequencing = kPrompts,
           .channels_last = GENERATE(false, true),
           .checkpoint_offsets = kOffsets,
           .checkpoint_indices = kCheckpointSlots})
      .run_and_check();
}
