// Finds a block's tasks, and brings what each needs into shared memory.
#pragma once

#include "delta/backward/room.cuh"
#include "delta/backward/slopes.cuh"
#include "delta/prefill/channel_steps.cuh"
#include "delta/prefill/move.cuh"

namespace lathe::delta {

template <BackwardConfig B>
class TaskInputs {
  static constexpr PrefillConfig kChunked = B.chunk();
  static constexpr int kKeyPanels = kChunked.key_panels();
  static constexpr bool kByChannel = B.shape.channel_decay != 0;

 public:
  static constexpr bool kSharesQueries = B.shape.query_heads == B.shape.key_heads;

  LATHE_INLINE TaskInputs(const BackwardParams& p, const Room<B>& room) : p_(p), room_(room) {}

  // Among the block's own.
  LATHE_INLINE Task first_from(u32 number) const {
#pragma unroll 1
    for (; number / B.shape.key_heads < p_.chunk_count; number += ptx::block_count()) {
      const u32 head = head_of<B>(p_.scans.rule, number % B.shape.key_heads, 0);
      const Chunk chunk = chunk_with(p_.scans, number / B.shape.key_heads, head);
      if (chunk.left > 0) return {chunk, 0, number};
    }
    return {};
  }

  LATHE_INLINE Task after(Task task) const {
    if (++task.member == B.family()) return first_from(task.number + ptx::block_count());
    task.chunk.stream += p_.scans.rule.cyclic != 0 ? B.shape.key_heads : 1;
    return task;
  }

  // T, the scores, the decays, and any decayed keys.
  LATHE_INLINE void fetch_prepared(const Chunk& chunk) const {
    if (uniform(chunk.left) == 0) return;
    const Stage<kChunked> stage = room_.chunk();
    if (room_.place.group == 1) {
      for_each_recorded(chunk.record<kChunked>(p_.scans), stage,
                        [](const Word* from, Word* to, bool recorded) {
                          ptx::copy_async_past_l1(to, from, recorded);
                        });
    }
    if constexpr (kByChannel) {
      decayed_keys(chunk).template fetch<kKeyPanels>(
          room_.place.group == 0 ? stage.k() : stage.lasting_k(), chunk);
    }
    ptx::commit_copies();
  }

  // Asks L2 for all that is fetched only just before it is needed.
  LATHE_INLINE void prefetch(const Task& task) const {
    const Chunk& chunk = task.chunk;
    const int thread = static_cast<int>(own_thread());
    if (chunk.left == 0) return;
    if (room_.place.group == 1) {
      const int byte = smaller(thread * 128, kChunked.record_bytes() - 1);
      ptx::prefetch_line(chunk.record<kChunked>(p_.scans) + byte / kWordBytes);
    }
    const Gates& gates = p_.scans.rule.gates;
    if (kByChannel && room_.place.group == 0) prefetch_channel_gates<kChunked>(gates, chunk);
    if (thread / 2 >= chunk.left || thread % 2 >= kKeyPanels) return;
    const auto ask_for = [&](const TokenView& view, u32 head, int byte) {
      ptx::prefetch_line(view.at(chunk.sequence(), chunk.first + thread / 2, head) + byte);
    };
    const auto ask_for_keys = [&](const Columns& keys) {
      ask_for(keys.view, keys.head, thread % 2 * kPanelRowBytes);
    };
    const GateView& gate = gates.views[room_.place.group == 0 ? Gates::kBeta : Gates::kG];
    if (gate.dtype != DType::none) ask_for(gate.view, chunk.head(), 0);
    if (needs_keys(task.member)) ask_for_keys(own_keys(chunk));
    if constexpr (kByChannel) ask_for_keys(decayed_keys(chunk));
  }

  // Leaves Q and K in fp16, and what the gates' gradients need. Returns whether all is sound.
  LATHE_INLINE bool convert_keys_and_gates(const Chunk& chunk, u32 member) const {
    const u32 group = room_.place.group;
    const Panel keys = room_.keys(group);
    if (member == 0 || !kSharesQueries) Room<B>::sync_groups();  // the last ones have been read
    if (needs_keys(member)) own_keys(chunk).template fetch<kKeyPanels>(keys, chunk);
    ptx::commit_copies();
    if (room_.place.warp < 2) note_slopes(chunk);
    if constexpr (kByChannel) {
      if (room_.has_columns())
        ChannelSteps<kChunked>(p_.scans.rule.gates, chunk, group)
            .template store<1>(room_.steps() + group);
    }
    if (!needs_keys(member)) return true;
    ptx::wait_for_copies<0>();
    ptx::sync_warp();
    const float largest = largest_in_row<kChunked>(keys);
    const float norm = convert<kChunked>(keys, p_.scans.rule.l2norm != 0);
    if (lane_index() % 2 == 0) room_.vectors().norms[group][converted_row()] = norm;
    // Numbers that are all tiny would lose their bits in fp16.
    return any_in_group(group, largest * norm > 0x1p-10F) || largest == 0;
  }

 private:
  LATHE_INLINE static u32 own_thread() { return ptx::hidden(ptx::thread_index()) % kGroupThreads; }

  // The first group has K, and the second Q.
  LATHE_INLINE Columns own_keys(const Chunk& chunk) const {
    return room_.place.group == 0 ? keys_of<kChunked>(p_.scans, chunk.head())
                                  : queries_of<kChunked>(p_.scans, chunk.head());
  }
  LATHE_INLINE Columns decayed_keys(const Chunk& chunk) const {
    return room_.place.group == 0 ? keys_of<kChunked>(p_.scans, chunk.head(), true)
                                  : lasting_keys_of<kChunked>(p_.scans, chunk.head());
  }
  LATHE_INLINE bool needs_keys(u32 member) const {
    return member == 0 || B.takes_keys_late() || (!kSharesQueries && room_.place.group == 1);
  }

  // A thread has a token: its beta in the first group, and its decay in the second.
  LATHE_INLINE void note_slopes(const Chunk& chunk) const {
    const Gates& gates = p_.scans.rule.gates;
    const u32 token = own_thread();
    if (static_cast<int>(token) >= chunk.left || (kByChannel && room_.place.group == 1)) return;
    const TokenGates own(gates, chunk.sequence(), chunk.first + token, chunk.head());
    if (room_.place.group == 0) {
      room_.vectors().beta_slopes[token] = beta_slope(gates, own.values(gates).given[Gates::kBeta]);
    } else if constexpr (!kByChannel) {
      const DecaySlopes slopes = own.decay_slopes(gates);
      room_.decay_slopes()[0][token] = slopes.by_gate;
      room_.decay_slopes()[1][token] = slopes.by_a_log;
    }
  }

  const BackwardParams& p_;
  const Room<B>& room_;
};

}  // namespace lathe::delta
