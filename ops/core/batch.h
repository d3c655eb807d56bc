// Checks what the ops on sequences share: token axes, states and indices. lathe/delta.h has the
// rules.
#pragma once

#include <initializer_list>

#include "common/sequences.h"
#include "ops/core/call.h"

namespace lathe::ops {

constexpr std::int64_t kMaxSequences = 1 << 20;
constexpr std::int64_t kMaxTokens = 1 << 30;
constexpr std::int64_t kMaxSlots = (std::int64_t{1} << 31) - 1;

// A call gives the token axes, and the tools give a length. settle() works out the other.
struct BatchProblem {
  std::int64_t sequences;
  std::int64_t length;  // the mean
  std::int64_t rows;    // of the token axes: 1 with cu_seqlens, else the sequences
  std::int64_t tokens;  // in each row
  int aligned;          // pointers and strides of what moves in vectors are multiples of 16 bytes
  int is_even = 0;      // the call has no cu_seqlens, so the host knows the lengths

  void settle();
  // For plans that follow the count of all tokens. It is at least 1, since empty sequences have
  // work too.
  void settle_packed();
  std::int64_t all_tokens() const { return rows * tokens; }

  // All its tokens in one row, as if it had cu_seqlens.
  BatchProblem in_one_row() const {
    return {sequences, 0, 1, larger<std::int64_t>(all_tokens(), 1), aligned, is_even};
  }

  // Another batch, with its sequences packed.
  BatchProblem packed(std::int64_t sequence_count, std::int64_t token_count) const {
    return {sequence_count, 0, 1, token_count, aligned};
  }
};

enum class Counted { sequences, tokens };

// clang-format off
template <Counted kCounted, std::int64_t kMostTunedLength>
inline constexpr auto kBatchFields = LATHE_FIELDS(BatchProblem,
    fields::size(LATHE_MEMBER(sequences), "sequence count").up_to(kMaxSequences).tuned_up_to(256)
        .as_count(kCounted == Counted::sequences),
    fields::size(LATHE_MEMBER(length), "tokens in each sequence").up_to(kMaxTokens)
        .tuned_up_to(kMostTunedLength),
    fields::derived(LATHE_MEMBER(rows)),
    fields::derived(LATHE_MEMBER(tokens)).up_to(kMaxTokens).as_count(kCounted == Counted::tokens),
    fields::key(LATHE_MEMBER(aligned), kAlignedHelp).flag().by_default(true),
    fields::derived(LATHE_MEMBER(is_even)).flag());
// clang-format on

// The members of an op's struct that place its sequences and states.
struct StateTensors {
  template <class Args>
  static StateTensors of(const Call& call, const Args& args) {
    return {call[args.cu_seqlens],
            call[args.initial_state],
            call[args.final_state],
            call[args.pool],
            call[args.indices],
            call[args.write_indices],
            call[args.accepted],
            call[args.has_initial_state],
            call[args.draft_pool],
            call[args.checkpoint_offsets],
            call[args.checkpoint_indices],
            args.first_valid_slot};
  }

  const Tensor& source() const { return pool.present() ? pool : initial_state; }
  const Tensor& destination() const {
    return draft_pool.present() ? draft_pool : pool.present() ? pool : final_state;
  }
  const Tensor& destination_indices() const {
    return write_indices.present() ? write_indices : indices;
  }

  Tensor cu_seqlens = kAbsent;
  Tensor initial_state = kAbsent;
  Tensor final_state = kAbsent;
  Tensor pool = kAbsent;
  Tensor indices = kAbsent;
  Tensor write_indices = kAbsent;
  Tensor accepted = kAbsent;
  Tensor has_initial_state = kAbsent;
  Tensor draft_pool = kAbsent;
  Tensor checkpoint_offsets = kAbsent;
  Tensor checkpoint_indices = kAbsent;
  int first_valid_slot = 0;
  bool stores_last = false;  // to the first draft's place, even where there are drafts
};

// Fails unless it is from 1 to `most`.
int bounded(std::int64_t size, std::int64_t most, const char* tensor, const char* unit);

// Lets a sequence's one write index stand for this many drafts, which lie this many bytes apart.
void spread_drafts(Sequences& all, std::int64_t drafts, std::int64_t bytes);

// A tensor that is absent leaves its view empty.
class Batch {
 public:
  using Shape = std::initializer_list<std::int64_t>;

  // `first` has the token axes, and then `own_axes` more. `axes` spells them out for a message.
  Batch(Call& call, const Tensor& first, int own_axes, const char* axes,
        const StateTensors& states);

  // The size of one of a tensor's own axes. It must have as many axes as the first.
  std::int64_t own_size(const Tensor& tensor, int axis) const;

  // The tensor has the token axes and then this shape, whose first axis is taken for the heads.
  void take_tokens(TokenView& view, const Tensor& tensor, Shape own, const char* reason);
  void take_indices(IndexView& view, const Tensor& tensor);
  void take_per_sequence(IndexView& view, const Tensor& tensor, int most_axes);
  void take_state(StateView& view, const Tensor& tensor);

  // The states have this shape after their first axis. Returns their dtype, or none.
  DType take_sequences(Sequences& all, Shape shape, const char* reason);

  // After take_sequences, if there is a draft_pool. Its states have this shape after `axes` axes.
  // With one, the caller spreads the drafts within a slot.
  void take_draft_pool(Sequences& all, int axes, Shape shape, const char* reason);

  // After take_sequences, if there are checkpoint_offsets.
  void take_checkpoint_offsets(Checkpoints& points, const Sequences& all);

  // Notes a tensor that kernels move in vectors along its last axis.
  void needs_alignment(const Tensor& tensor);

  const StateTensors& states() const { return states_; }
  BatchProblem problem() const { return problem_; }
  int token_axes() const { return token_axes_; }

 private:
  DType check_states(Shape shape, const char* reason) const;

  Call& call_;
  Tensor first_;
  StateTensors states_;
  int token_axes_;
  BatchProblem problem_{};
};

}  // namespace lathe::ops
