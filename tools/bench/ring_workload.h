// The rings of a workload with replay. Their cursors differ, as in a server, so that one call of 16
// sequences or more costs the mean of a whole ring.
#pragma once

#include "delta/rule.h"
#include "tools/bench/batch_workload.h"
#include "tools/bench/delta_reference.h"

namespace lathe::tools {

class RingWorkload {
 public:
  // Adds its buffers, and takes the states' stores that it saves from the least bytes. With no
  // dtype, there is no ring.
  RingWorkload(Workload& workload, const delta::RuleShape& shape, DType record,
               const Lengths& batch, bool drafts);

  template <class Args>
  void give(Args& args, const Views& views) const {
    if (!is_on_) return;
    args.ring_k = views(first_ + kKeys, {shape_.key_heads, rows_, shape_.key_dim});
    args.ring_u = views(first_ + kUpdates, {shape_.heads(), rows_, shape_.value_dim});
    args.ring_g = shape_.channel_decay != 0
                      ? views(first_ + kGates, {shape_.heads(), rows_, shape_.key_dim})
                      : views(first_ + kGates, {shape_.heads(), rows_});
    args.cursors = views(first_ + kCursors);
    args.ring_starts = views(first_ + kRingStarts);
    if constexpr (requires { args.ring_drafts; }) {
      args.ring_length = kLength;
      args.ring_drafts = drafts_;
    }
  }

  // The state of one head of sequence n, with its records.
  delta::Values current_state(const InputReader& read, std::int64_t n, std::int64_t head) const;

  // Whether the step stores the state from before its tokens, or after them.
  bool stores_before(std::int64_t n) const { return drafts_ && end(n) > kLength; }
  bool stores_after(std::int64_t n) const { return !is_on_ || (!drafts_ && end(n) >= kLength); }

 private:
  static constexpr int kLength = 16;
  enum : std::size_t { kKeys, kUpdates, kGates, kCursors, kRingStarts };

  // Any 16 neighbours have each count once, and a lone sequence has about the mean.
  std::int64_t records(std::int64_t n) const {
    return is_on_ ? 7 * (n + 1) % kLength + drafts_ : 0;
  }
  std::int64_t end(std::int64_t n) const { return records(n) + batch_.length; }

  delta::RuleShape shape_;
  Lengths batch_;
  std::size_t first_;
  bool is_on_;
  bool drafts_;
  std::int64_t rows_;
};

}  // namespace lathe::tools
