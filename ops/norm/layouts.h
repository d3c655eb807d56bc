// Choosing and naming RowLayouts: what the forward and backward planners share.
#pragma once

#include <string>
#include <vector>

#include "jit/kernel.h"
#include "ops/norm/problem.h"

namespace lathe::norm {

constexpr int kRegistersPerSm = 65536;

// The smallest cluster, up to `most`, whose blocks hold the row with `block_vectors` each.
int fit_cluster(const RowProblem& problem, int block_vectors, int most);

// The fewest threads that hold the row with at most `items` vectors each, one row to a block.
RowLayout fit_layout(const RowProblem& problem, int items, int cluster);

// A layout that visits the row in tiles of this size.
RowLayout tiled_layout(const RowProblem& problem, int threads, int items, int cluster);

// As many rows as make a block of about `threads`, and a whole warp at least.
RowLayout fill_block(RowLayout layout, int threads);

// The layouts worth a try, legal or not: all that fit, with blocks of these sizes, and tiled ones.
std::vector<RowLayout> candidate_layouts(const RowProblem& problem,
                                         std::initializer_list<int> block_threads);

// Null if the layout is legal, or else why not.
const char* objection(const RowLayout& layout, const jit::Architecture& architecture);

// The most registers that a thread may have, with this many blocks on an SM.
int register_budget(const RowLayout& layout, int resident);

// Registers for one vector's worth of a parameter.
int parameter_registers(const RowLayout& layout, DType parameter);

jit::Initializer initializer_of(const RowLayout& layout);
std::string shape_name(const RowLayout& layout);   // "_h4096_bf16"
std::string layout_name(const RowLayout& layout);  // "_t256_i2"

// "_w", or "_wfp32" for a parameter with a dtype of its own.
std::string parameter_name(const char* letters, DType parameter, const RowLayout& layout);

}  // namespace lathe::norm
