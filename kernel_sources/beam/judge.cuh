// Scores a request's candidates, from the copy of its slot in shared memory.
#pragma once

#include "beam/search.cuh"

namespace lathe::beam {

// What turns a sum of log-probabilities into a score.
struct Penalties {
  float now;    // for a hypothesis that ends in this step
  float bound;  // for the best that a live beam can still become
};

struct Judge {
  const Request& request;
  const Beam* beams;
  const Normaliser* normalisers;
  float penalty;  // now
  float factor = request.pooled != 0 ? 1 : penalty;
  float diversity_rate = request.diversity_rate;

  LATHE_INLINE float spread(u32 beam) const { return diversity_rate * static_cast<float>(beam); }

  LATHE_INLINE auto scorer(u32 beam) const {
    const Beam from = beams[beam];
    return [row = normalisers[beam], cum = from.length != 0 ? lowest() : from.cum, factor = factor,
            spread = spread(beam)](float value) {
      return (row.log_prob(value) + cum) * factor + spread;
    };
  }

  LATHE_INLINE bool ends(u32 token) const { return is_among(request.ends, token); }
  LATHE_INLINE bool excludes(u32 token) const { return is_among(request.excluded, token); }

  // Where a candidate leads.
  template <Packing P>
  LATHE_INLINE Hypothesis extend(const RankedKey<P>& key) const {
    const u32 parent = key.parent();
    const Beam from = beams[parent];
    const u32 steps = request.steps + 1;
    if (from.length != 0)
      return {from.score, from.cum, from.length, steps, {P.pack(parent, from.token), 0}, 0};
    const float log_prob = normalisers[parent].log_prob(key.value());
    const float cum = log_prob + from.cum;
    return {cum * penalty, cum, steps, steps, {P.pack(parent, key.token()), log_prob}, 0};
  }

 private:
  LATHE_INLINE static bool is_among(const int (&ids)[kMaxEnds], u32 token) {
    u32 nearest = ~0U;
#pragma unroll
    for (const int id : ids) nearest = smaller(nearest, id ^ token);
    return nearest == 0;
  }
};

}  // namespace lathe::beam
