// What the forward and backward norms share: the rows of a problem, and layouts for them.
#pragma once

#include <cstdint>
#include <vector>

#include "base/field.h"
#include "common/row_layout.h"
#include "jit/target.h"

namespace lathe::norm {

// The variants. Kernels have the same number in `centred`.
enum class Kind { rms, layer };

constexpr int kMaxItems = 16;
constexpr std::int64_t kMaxHidden = std::int64_t{1} << 26;
constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - 1;

struct RowProblem {
  std::int64_t count;
  RowLayout bare;  // for one thread: a planner fills in the knobs
  int aligned;
  int batch_invariant;

  void settle();
  // Whether the rows keep a GPU busy, so that throughput counts for more than latency.
  bool fill_the_card() const;
  // What must be legal for this layout to be chosen. With batch_invariant, that is the layout for a
  // misaligned view, since the choice must not depend on the address.
  RowLayout costliest(RowLayout layout) const;
  int vectors() const { return bare.vectors(); }
  bool is_ragged() const { return bare.hidden * size_of(bare.dtype) % kWordBytes != 0; }
};

inline constexpr std::array kCuts{"aligned", "peeled", "fixed"};

// clang-format off
inline constexpr auto kLayoutFields = LATHE_FIELDS(RowLayout,
    fields::key(LATHE_MEMBER(hidden), "elements in a row").up_to(kMaxHidden),
    fields::key(LATHE_MEMBER(dtype), "dtype of the inputs").of(kReals),
    fields::key(LATHE_MEMBER(batched), "rows whose axes merge into three strides, and no fewer")
        .named("three_strides").flag(),
    fields::derived(LATHE_MEMBER(cut)).choice(kCuts, "Cut"),
    fields::knob(LATHE_MEMBER(threads)),
    fields::knob(LATHE_MEMBER(items)),
    fields::knob(LATHE_MEMBER(cluster)),
    fields::knob(LATHE_MEMBER(rows)));

inline constexpr auto kRowFields = LATHE_FIELDS(RowProblem,
    fields::size(LATHE_MEMBER(count), "row count").named("rows").up_to(kMaxRows).as_count(),
    fields::nested(LATHE_MEMBER(bare), kLayoutFields),
    fields::key(LATHE_MEMBER(aligned), kAlignedHelp).flag().by_default(true),
    fields::key(LATHE_MEMBER(batch_invariant), kInvariantHelp).flag());
// clang-format on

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

}  // namespace lathe::norm
