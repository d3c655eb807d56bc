// Launches mHC's backward pass, over all tokens at once or over as many as the workspace holds.
#include <algorithm>

#include "ops/mhc/backward.h"

namespace lathe::mhc {
namespace {

using Job = BackwardParams;

// The card may have room for fewer clusters than were planned, and so give fewer partial sums.
void count_clusters(BackwardParams& params, ops::Launches launches) {
  const u32 groups = launches[params.forward.tokens > 0 ? 1 : 0].blocks() / params.cluster;
  params.jobs[Job::kFn].parts = params.jobs[Job::kWeight].parts = groups;
  params.jobs[Job::kBase].parts = params.jobs[Job::kScale].parts =
      params.gate_blocks + groups * params.deferring_warps;
}

BackwardParams pass_from(BackwardParams pass, u32 first) {
  Params& forward = pass.forward;
  const bool is_last = forward.tokens - first <= forward.pass_tokens;
  forward.tokens = smaller(forward.tokens - first, forward.pass_tokens);
  for (Tokens* view :
       {&forward.x, &forward.residual, &forward.post, &forward.comb, &forward.residual_out,
        &forward.post_out, &forward.comb_out, &forward.out, &forward.pre, &forward.pre_out,
        &forward.projection, &pass.dresidual_out, &pass.dresidual, &pass.dx, &pass.dpre}) {
    if (view->data != nullptr) view->data = view->at(first);
  }
  for (const int index : {Job::kPost, Job::kComb}) {
    SumJob& job = pass.jobs[index];
    if (job.count == 0) continue;
    job.count = forward.tokens * job.run;
    job.part_stride = u64{forward.tokens} * job.run_stride;
    job.sums += u64{first} * job.run * sizeof(float);
  }
  // A parameter's sum over the passes so far lies just before its parts, as one more of them.
  for (const int index : {Job::kFn, Job::kWeight, Job::kBase, Job::kScale}) {
    SumJob& job = pass.jobs[index];
    const float* so_far = job.terms - job.part_stride;
    if (first > 0) {
      job.terms = so_far;
      ++job.parts;
    }
    if (is_last) continue;
    job.sums = reinterpret_cast<char*>(const_cast<float*>(so_far));
    job.dtype = DType::f32;
  }
  return pass;
}

}  // namespace

void Backward::launch(Params& params, ops::Launches launches, CUstream stream) {
  if (params.cluster != 0) count_clusters(params, launches);
  const u32 tokens = params.forward.tokens;
  const u32 step = params.forward.pass_tokens;
  if (step == tokens) return ops::launch_in_turn(params, launches, stream);
  // The plan then ends with two launches of the sums: for a whole pass, and for the last.
  const bool adds_up = std::ranges::any_of(params.jobs, &SumJob::count);
  const std::size_t others = launches.size() - (adds_up ? 2 : 0);
  for (u32 first = 0; first < tokens; first += step) {
    const BackwardParams pass = pass_from(params, first);
    ops::launch_in_turn(pass, launches.first(others), stream);
    if (adds_up) launches[tokens - first > step ? others : others + 1](&pass, stream);
  }
}

}  // namespace lathe::mhc
