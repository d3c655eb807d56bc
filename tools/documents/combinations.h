// Multiplies a manifest's lists out.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace lathe::tools {

// Each way to take one value from every list. The last list changes fastest.
template <class Value>
class Combinations {
 public:
  void add_list(std::vector<Value> values) { lists_.push_back(std::move(values)); }
  std::size_t list_count() const { return lists_.size(); }

  // It stops counting above `most`, so it cannot overflow.
  std::size_t count(std::size_t most) const {
    std::size_t product = 1;
    for (const std::vector<Value>& values : lists_)
      product = std::min(product * values.size(), most + 1);
    return product;
  }

  std::vector<Value> operator[](std::size_t number) const {
    std::vector<Value> taken(lists_.size());
    for (std::size_t i = lists_.size(); i-- > 0; number /= lists_[i].size())
      taken[i] = lists_[i][number % lists_[i].size()];
    return taken;
  }

 private:
  std::vector<std::vector<Value>> lists_;
};

}  // namespace lathe::tools
