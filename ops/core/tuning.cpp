#include "ops/core/tuning.h"

#include <algorithm>

namespace lathe::ops {
namespace {

std::int64_t twin_value(const Field& field, std::int64_t value) {
  if (!field.affects_speed) return field.fallback;
  const bool is_fp16 = field.kind == Field::Kind::dtype && static_cast<DType>(value) == DType::f16;
  return is_fp16 ? static_cast<std::int64_t>(DType::bf16) : value;
}

Box keys_of(const Problem& problem, bool of_twin) {
  Box keys;
  for (const Field& field : problem.op().fields) {
    if (field.role == Field::Role::key)
      field.member.set(keys.data(), of_twin ? twin_value(field, problem[field]) : problem[field]);
  }
  return keys;
}

}  // namespace

bool Tuned::serves(const Problem& problem) const {
  return std::ranges::all_of(ranges, [&](const Range& range) {
    return range.least <= problem[*range.size] && problem[*range.size] <= range.most;
  });
}

void Tuning::add(const Problem& problem, const jit::Architecture& architecture, Tuned tuned) {
  entries_[{&problem.op(), &architecture, keys_of(problem, false)}].push_back(std::move(tuned));
}

std::span<const Tuned> Tuning::entries(const Problem& problem,
                                       const jit::Architecture& architecture) const {
  if (entries_.empty()) return {};
  for (const bool of_twin : {false, true}) {
    const auto found = entries_.find({&problem.op(), &architecture, keys_of(problem, of_twin)});
    if (found != entries_.end()) return found->second;
  }
  return {};
}

const Tuned* Tuning::find(const Problem& problem, const jit::Architecture& architecture) const {
  for (const Tuned& tuned : entries(problem, architecture)) {
    if (tuned.serves(problem)) return &tuned;
  }
  return nullptr;
}

}  // namespace lathe::ops
