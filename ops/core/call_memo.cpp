#include "ops/core/call_memo.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace lathe::ops {
namespace {

constexpr std::size_t kUnit = sizeof(std::uint64_t);

std::uint64_t bits_at(const void* args, std::size_t offset) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(args) + offset, sizeof(bits));
  return bits;
}

}  // namespace

CheckedCall::CheckedCall(const Op& op)
    : params(op),
      op_(op),
      workspace_(op.find_argument(Argument::Role::workspace)),
      workspace_size_(op.find_argument(Argument::Role::workspace_bytes)) {
  claims.reserve(op.arguments.size());
  launches.reserve(Plan::kMaxLaunches);
  expected_.reserve(op.args_bytes / kUnit);
  extents_.reserve(op.arguments.size());
}

void CheckedCall::expect(const void* args, std::size_t offset, std::uint64_t mask) {
  expected_.push_back({offset, mask, bits_at(args, offset) & mask});
}

// Of the address, only its alignment can matter to a check or a planner.
void CheckedCall::expect_tensor(const void* args, const Argument& argument) {
  static_assert(offsetof(lathe_tensor, rank) == offsetof(lathe_tensor, dtype) + kUnit / 2);
  const lathe_tensor& tensor = argument.tensor_in(args);
  const std::size_t start = argument.member.offset;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    expect(args, start + offsetof(lathe_tensor, shape) + axis * kUnit);
    expect(args, start + offsetof(lathe_tensor, strides) + axis * kUnit);
  }
  expect(args, start + offsetof(lathe_tensor, dtype));
  expect(args, start + offsetof(lathe_tensor, data),
         is_present(tensor) ? kWordBytes - 1 : ~std::uint64_t{0});
}

void CheckedCall::remember(const void* args, const jit::Runtime& runtime,
                           const jit::DeviceScope& scope) {
  expected_.clear();
  for (const Argument& argument : op_.arguments) {
    const bool is_compared = argument.role != Argument::Role::config && &argument != workspace_ &&
                             &argument != workspace_size_;
    if (argument.is_tensor()) {
      expect_tensor(args, argument);
    } else if (is_compared && argument.member.offset % kUnit == 0) {
      expect(args, argument.member.offset);  // with the next member, if both have four bytes
    }
  }
  extents_.clear();
  input_count_ = 0;
  for (const auto& [argument, region] : claims) {
    extents_.push_back({argument->member.offset + offsetof(lathe_tensor, data),
                        region.end() - region.start, region.start, region.start});
    input_count_ += argument->is_written() ? 0 : 1;
  }
  const char* config = op_.forced_config(args);
  config_ = config == nullptr ? std::nullopt : std::optional<std::string>(config);
  runtime_id_ = runtime.id();
  context_ = scope.context();
  has_launched_ = false;
  is_valid_ = true;
}

bool CheckedCall::covers(const void* args) const {
  if (!is_valid_) return false;
  for (const Expected& expected : expected_) {
    if ((bits_at(args, expected.offset) & expected.mask) != expected.bits) return false;
  }
  const char* config = op_.forced_config(args);
  return (config == nullptr ? !config_ : config_ == config) && lie_as_checked(args);
}

// What is written must be apart from each other tensor, or as far from it as in the checked call.
bool CheckedCall::lie_as_checked(const void* args) const {
  for (const Extent& extent : extents_) {
    extent.start = bits_at(args, extent.offset);
    if (extent.start == 0) return false;
  }
  for (const Extent& a : std::span(extents_).subspan(input_count_)) {
    for (const Extent& b : std::span(extents_.data(), &a)) {
      // One comparison for both orders, since a branch on which comes first is hard to predict.
      const bool meet = a.start + a.bytes - 1 - b.start < a.bytes + b.bytes - 1;
      if (meet && a.start - b.start != a.checked_start - b.checked_start) return false;
    }
  }
  return true;
}

const void* CheckedCall::first_address(const void* args) const {
  return claims.empty() ? nullptr : claims.front().argument->tensor_in(args).data;
}

bool CheckedCall::lacks_workspace(const void* args) const {
  return workspace_bytes > 0 && (workspace_->member.in<void*>(args) == nullptr ||
                                 workspace_size_->member.in<std::size_t>(args) < workspace_bytes);
}

void CheckedCall::check_workspace(const void* args) const {
  const void* data = workspace_->member.in<void*>(args);
  const auto given = workspace_size_->member.in<std::size_t>(args);
  if (lacks_workspace(args)) {
    reject("workspace must have ", workspace_bytes, " bytes, got ",
           data == nullptr ? "a null pointer" : std::to_string(given));
  }
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  if (start % kWordBytes != 0)
    reject("workspace must be aligned to ", kWordBytes, " bytes, got the address ", data);
  const auto meets = [&](const Extent& other) {
    return start + workspace_bytes - 1 - other.start < workspace_bytes + other.bytes - 1;
  };
  if (std::ranges::any_of(extents_, meets))
    check_workspace_overlap(op_, args, {start, static_cast<std::int64_t>(workspace_bytes)});
}

void CheckedCall::launch(jit::Runtime& runtime, const void* args, CUstream stream) {
  if (workspace_bytes > 0) check_workspace(args);
  // The first launch was counted when its kernels were looked up.
  if (std::exchange(has_launched_, true)) runtime.count_hits(launches.size());
  params.relocate(args);
  op_.launch(params.data(), launches, stream);
}

CallMemo::CallMemo(const Op& op) {
  calls_.reserve(kCalls);
  for (unsigned i = 0; i < kCalls; ++i) calls_.emplace_back(op);
}

CallMemo& CallMemo::of_this_thread(const Op& op) {
  using Memos = std::vector<std::unique_ptr<CallMemo>>;
  // A plain pointer is the quickest to reach, and stays usable while the thread ends.
  thread_local Memos* memos = nullptr;
  if (memos == nullptr) [[unlikely]] {
    struct Owner {
      ~Owner() { delete std::exchange(memos, nullptr); }
    };
    thread_local const Owner owner;
    memos = new Memos(registry().size());
  }
  std::unique_ptr<CallMemo>& memo = (*memos)[op.index];
  if (!memo) [[unlikely]]
    memo = std::make_unique<CallMemo>(op);
  return *memo;
}

CheckedCall& CallMemo::vacate() {
  calls_[oldest_].forget();
  return calls_[oldest_];
}

}  // namespace lathe::ops
