// What an op's exported functions do behind the C border. `args` is the op's whole struct.
#pragma once

#include "jit/runtime.h"
#include "ops/core/tuning.h"

namespace lathe::ops {

struct Context {
  jit::Runtime runtime;
  Tunings tunings;
};

// Unless it is null, `needed` gets the workspace's size, and a call with less launches nothing.
void launch(Context& context, const Op& op, const void* args, CUstream stream,
            std::size_t* needed = nullptr);

// These cover every count up to `most`, or up to the call's own if that is 0.
void prepare(Context& context, const Op& op, const void* args, std::int64_t most, CUstream stream);
std::size_t workspace_size(const Context& context, const Op& op, const void* args,
                           std::int64_t most, CUstream stream);

}  // namespace lathe::ops
