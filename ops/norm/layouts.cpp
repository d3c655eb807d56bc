#include "ops/norm/layouts.h"

#include <algorithm>
#include <bit>

namespace lathe::norm {
namespace {

constexpr int kRegistersPerSm = 65536;
constexpr int kMaxBlockThreads = 1024;

int whole_teams(int threads) {
  return threads < kWarpSize ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(threads)))
                             : round_up(threads, kWarpSize);
}

// Enough that a thread's share of the peeled ends fits in one item.
int least_threads(const RowLayout& layout) { return layout.cut == Cut::peeled ? 4 : 1; }

}  // namespace

void RowProblem::settle() {
  // Ragged rows have the same kernels wherever they lie.
  if (is_ragged()) aligned = 1;
  const bool whole_words = aligned != 0 && !is_ragged();
  bare.cut = whole_words ? Cut::aligned : batch_invariant != 0 ? Cut::fixed : Cut::peeled;
  bare.threads = bare.items = bare.cluster = bare.rows = 1;
}

// The count is rounded up to a power of two, so that warm-up meets both answers.
bool RowProblem::fill_the_card() const {
  constexpr u64 kFillingVectors = 1 << 16;
  return batch_invariant != 0 || std::bit_ceil<u64>(count) * vectors() > kFillingVectors;
}

RowLayout RowProblem::costliest(RowLayout layout) const {
  if (batch_invariant != 0) layout.cut = Cut::fixed;
  return layout;
}

RowLayout tiled_layout(const RowProblem& problem, int threads, int items, int cluster) {
  const RowLayout& bare = problem.bare;
  return {bare.hidden, bare.dtype, bare.batched, bare.cut, threads, items, cluster, 1};
}

int fit_cluster(const RowProblem& problem, int block_vectors, int most) {
  const int vectors = problem.vectors();
  int cluster = 1;
  while (cluster < most && vectors > cluster * block_vectors) cluster *= 2;
  return cluster;
}

RowLayout fit_layout(const RowProblem& problem, int items, int cluster) {
  const RowLayout& bare = problem.bare;
  const int vectors = bare.vectors();
  const int threads =
      whole_teams(std::max(ceil_div(vectors, items * cluster), least_threads(bare)));
  return tiled_layout(problem, threads, ceil_div(vectors, threads * cluster), cluster);
}

RowLayout fill_block(RowLayout layout, int threads) {
  layout.rows = std::max(1, std::max(threads, kWarpSize) / layout.threads);
  return layout;
}

std::vector<RowLayout> candidate_layouts(const RowProblem& problem,
                                         std::initializer_list<int> block_threads) {
  // Narrower teams would use only a part of each cache line that they touch.
  constexpr int kLeastThreads = 8;
  std::vector<RowLayout> layouts;
  for (const int cluster : {1, 2, 4, 8, 16}) {
    if (cluster > 1 && problem.vectors() < cluster * 2 * kWarpSize) break;
    for (const int items : {1, 2, 3, 4, 6, 8, kMaxItems}) {
      const RowLayout layout = fit_layout(problem, items, cluster);
      if (items > 1 && layout.threads < (cluster == 1 ? kLeastThreads : 2 * kWarpSize)) break;
      for (const int threads : block_threads) {
        layouts.push_back(fill_block(layout, cluster == 1 ? threads : 0));
      }
    }
    const int threads = std::min(512, problem.vectors() / (4 * cluster) / kWarpSize * kWarpSize);
    if (threads > 0) layouts.push_back(tiled_layout(problem, threads, 2, cluster));
  }
  return layouts;
}

const char* objection(const RowLayout& layout, const jit::Architecture& architecture) {
  if (layout.threads < 1 || layout.threads != whole_teams(layout.threads)) {
    return "threads must be a power of two or a multiple of 32";
  }
  if (layout.threads < least_threads(layout)) return "misaligned rows need 4 threads or more";
  if (layout.items < 1 || layout.items > kMaxItems) return "items must be from 1 to 16";
  if (layout.rows < 1 || layout.block_threads() % kWarpSize != 0 ||
      layout.block_threads() > kMaxBlockThreads) {
    return "threads times rows must be a multiple of 32, up to 1024";
  }
  if (!std::has_single_bit(static_cast<unsigned>(layout.cluster)) ||
      layout.cluster > architecture.max_cluster) {
    return "the target has no cluster of that size";
  }
  if (layout.cluster > 1 && layout.threads < kWarpSize) return "a cluster needs 32 threads or more";
  if (layout.tiles() > 1 && layout.rows > 1) return "a row of several tiles needs a whole block";
  return nullptr;
}

int register_budget(const RowLayout& layout, int resident) {
  // Each quarter of an SM has its own registers, and deals them out to warps in eights.
  const int threads = round_up(layout.block_threads() * resident, 4 * kWarpSize);
  return std::min(255, kRegistersPerSm / threads / 8 * 8);
}

int parameter_registers(const RowLayout& layout, DType parameter) {
  return parameter == DType::none ? 0 : layout.vector() * size_of(parameter) / 4;
}

}  // namespace lathe::norm
