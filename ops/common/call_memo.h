// Remembers what recent calls came to. A model makes the same few calls in every layer, with other
// pointers, and checking and planning each anew would cost more than 0.3 us.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "common/types.h"
#include "lathe/core.h"

namespace lathe::ops {

// Everything about a call that checks and planners can see, but for where its tensors lie.
class Signature {
 public:
  // The first scalars must tell the op apart from others that share its memo.
  Signature(std::initializer_list<std::int64_t> scalars,
            std::initializer_list<const lathe_tensor*> tensors) {
    for (const std::int64_t scalar : scalars) add(scalar);
    for (const lathe_tensor* tensor : tensors) add(*tensor);
  }

 private:
  template <class Value>
  friend class CallMemo;

  static constexpr int kMaxWords = 112;
  static constexpr int kMaxTensors = 16;

  Signature() = default;

  void add(std::uint64_t word) {
    words_[word_count_++] = word;
    hash_ = hash_ * 33 + word;
  }

  void add(const lathe_tensor& tensor) {
    const auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
    ++position_;
    if (tensor.dtype == LATHE_DTYPE_NONE && tensor.rank == 0 && start == 0) return;
    const auto rank = static_cast<unsigned>(tensor.rank);
    usable_ = usable_ && start != 0 && rank <= LATHE_MAX_RANK && tensor_count_ < kMaxTensors &&
              word_count_ + 1 + 2 * rank <= kMaxWords;
    if (!usable_) return;
    add(u64{static_cast<u32>(tensor.dtype)} << 32 | position_ << 16 | rank << 8 |
        start % kWordBytes);
    std::uint64_t last = 0;
    for (unsigned axis = 0; axis < rank; ++axis) {
      add(tensor.shape[axis]);
      add(tensor.strides[axis]);
      last += (static_cast<std::uint64_t>(tensor.shape[axis]) - 1) * tensor.strides[axis];
    }
    starts_[tensor_count_] = start;
    ends_[tensor_count_++] = start + (last + 1) * size_of(static_cast<DType>(tensor.dtype));
  }

  // Two tensors must be apart, or lie to each other exactly as they did in the checked call.
  bool is_covered_by(const Signature& checked) const {
    if (word_count_ != checked.word_count_) return false;
    std::uint64_t differing = 0;
    for (unsigned i = 0; i < word_count_; ++i) differing |= words_[i] ^ checked.words_[i];
    if (differing != 0) return false;
    for (unsigned i = 1; i < tensor_count_; ++i) {
      for (unsigned j = 0; j < i; ++j) {
        if (starts_[i] < ends_[j] && starts_[j] < ends_[i] &&
            starts_[i] - starts_[j] != checked.starts_[i] - checked.starts_[j]) {
          return false;
        }
      }
    }
    return true;
  }

  std::uint64_t hash_ = 1;
  unsigned word_count_ = 0;
  unsigned tensor_count_ = 0;
  unsigned position_ = 0;
  bool usable_ = true;
  std::array<std::uint64_t, kMaxWords> words_;
  std::array<std::uintptr_t, kMaxTensors> starts_;
  std::array<std::uintptr_t, kMaxTensors> ends_;
};

template <class Value>
class CallMemo {
 public:
  // It is made on a thread's first call. In thread-local storage itself, it would be taken from the
  // stack of every thread in the process.
  static CallMemo& of_this_thread() {
    thread_local CallMemo* memo = nullptr;
    if (memo == nullptr) [[unlikely]] {
      struct Owner {
        ~Owner() { delete std::exchange(memo, nullptr); }
      };
      thread_local const Owner owner;
      memo = new CallMemo;
    }
    return *memo;
  }

  // The value of a call that passed its checks, and so shows that this one would. Else null.
  Value* find(const Signature& call) {
    for (unsigned i = 0; call.usable_ && i < count_; ++i) {
      if (hashes_[i] == call.hash_ && call.is_covered_by(entries_[i].signature)) {
        return &entries_[i].value;
      }
    }
    return nullptr;
  }

  // Takes over the oldest entry, and returns its value for the caller to fill in.
  Value& remember(const Signature& checked) {
    const unsigned i = next_;
    next_ = (next_ + 1) % kEntries;
    count_ = larger(count_, i + 1);
    hashes_[i] = checked.hash_;
    Signature& kept = entries_[i].signature;
    kept.word_count_ = checked.usable_ ? checked.word_count_ : 0;
    std::copy_n(checked.words_.begin(), kept.word_count_, kept.words_.begin());
    std::copy_n(checked.starts_.begin(), checked.tensor_count_, kept.starts_.begin());
    return entries_[i].value;
  }

 private:
  static constexpr unsigned kEntries = 8;

  struct Entry {
    Signature signature;
    Value value;
  };

  unsigned count_ = 0;
  unsigned next_ = 0;
  std::array<std::uint64_t, kEntries> hashes_{};
  std::array<Entry, kEntries> entries_;
};

}  // namespace lathe::ops
