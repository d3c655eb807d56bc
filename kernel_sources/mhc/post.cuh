// mhc_post. A thread has a word of each stream of one token.
#pragma once

#include "mhc/mix.cuh"

namespace lathe::mhc {

template <PostConfig C>
LATHE_INLINE void post(const Params& p) {
  constexpr u32 kColumns = Streams<C.shape>::kColumns;
  constexpr u32 kWords = C.shape.hidden / kColumns;
  const u64 word = u64{ptx::block_index()} * C.kThreads + ptx::thread_index();
  const u32 token = p.first_token + word / kWords;
  const u32 column = word % kWords * kColumns;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (token >= smaller(p.tokens, p.first_token + p.pass_tokens)) return;
  const Word x = ptx::load_word(p.x.at(token) + size_of(C.shape.dtype) * column);
  const auto before = Streams<C.shape>::load(p.residual, token, column);
  Mixer<C.shape> mixer;
  mixer.post = mixer.post.load(p.post.at(token));
  if constexpr (C.shape.has_comb()) mixer.comb = mixer.comb.load(p.comb.at(token));
  mixer.mix(x, before).store(p.residual_out, token, column);
}

}  // namespace lathe::mhc
