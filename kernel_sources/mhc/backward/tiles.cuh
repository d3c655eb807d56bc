// Brings a block's columns of a tile of tokens into shared memory, with the tokens' records.
#pragma once

#include "common/packed.cuh"
#include "mhc/backward/backward.h"

namespace lathe::mhc {

template <BackwardConfig C>
class BackwardTile {
  static constexpr Shape kShape = C.shape;
  static constexpr int kN = kShape.streams;
  static constexpr int kElement = size_of(kShape.dtype);
  static constexpr int kRowWords = C.columns() * kElement / kWordBytes;

 public:
  // The inputs of a stage.
  static constexpr int kX = kN;
  static constexpr int kDout = kX + kShape.mixes();
  static constexpr int kGradients = kDout + C.collapses();

  LATHE_INLINE explicit BackwardTile(u32 round)
      : start_(ptx::shared_memory() + round % C.stages * C.stage_bytes()) {}

  // What is missing becomes zeros. `stream` is for a block that has only one.
  LATHE_INLINE void fetch(const BackwardParams& p, u32 first, u32 end, u32 first_column,
                          u32 stream) const {
    const Params& forward = p.forward;
#pragma unroll
    for (int word = 0; word < kTile * kRowWords; word += C.threads()) {
      const u32 token = (word + ptx::thread_index()) / kRowWords;
      const u32 byte = (word + ptx::thread_index()) % kRowWords * kWordBytes;
      const bool exists = first + token < end && first_column + byte / kElement < kShape.hidden;
      const auto copy = [&](int input, const Tokens& from, int its_stream) {
        ptx::copy_async_past_l1(reinterpret_cast<Word*>(row(input, token) + byte),
                                from.at(first + token, its_stream) + first_column * kElement + byte,
                                exists && from.data != nullptr);
      };
      if constexpr (C.only_fn != 0) {
        copy(0, kShape.mixes() ? forward.residual_out : forward.residual, static_cast<int>(stream));
      } else {
#pragma unroll
        for (int s = 0; s < kN; ++s) {
          copy(s, forward.residual, s);
          copy(kGradients + s, p.dresidual_out, s);
        }
        if (kShape.mixes()) copy(kX, forward.x, 0);
        if (C.collapses()) copy(kDout, forward.out, 0);
      }
    }
#pragma unroll
    for (int done = 0; done < kTile * C.record_bytes(); done += C.threads() * kWordBytes) {
      const u32 byte = done + ptx::thread_index() * kWordBytes;
      if (byte >= kTile * C.record_bytes()) break;
      ptx::copy_async_past_l1(reinterpret_cast<Word*>(start_ + C.records_at() + byte),
                              p.records + u64{first} * C.record_bytes() + byte,
                              first + byte / C.record_bytes() < end);
    }
    ptx::commit_copies();
  }

  LATHE_INLINE char* row(u32 input, u32 token) const {
    return start_ + input * C.input_bytes() + token * C.pitch();
  }

  // Four columns, counted from the block's first.
  LATHE_INLINE Packed<kShape.dtype, 4> columns(int input, u32 token, u32 column) const {
    struct alignas(4 * kElement) Aligned {
      Packed<kShape.dtype, 4> value;
    };
    return reinterpret_cast<const Aligned*>(row(input, token) + column * kElement)->value;
  }

  struct alignas(kWordBytes) Record {
    float values[C.record_floats()];
  };

  LATHE_INLINE Record& record(u32 token) const {
    return *reinterpret_cast<Record*>(start_ + C.records_at() + token * C.record_bytes());
  }

  // In bf16.
  LATHE_INLINE u16* dz(u32 token) const { return reinterpret_cast<u16*>(&record(token) + 1); }

 private:
  char* start_;
};

}  // namespace lathe::mhc
