// Times GPU work as a CUDA graph, which leaves the host's costs out.
#pragma once

#include <functional>
#include <memory>
#include <type_traits>

#include "jit/driver.h"

namespace lathe::tools {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, CUresult (*)(Handle)>;

class Timer {
 public:
  Timer();

  // For captured calls alone. Once a process has launched outside graphs on eight streams, a Hopper
  // card's short kernels take up to 0.2 us more or less, so later timings would not compare.
  CUstream stream() const { return stream_.get(); }

  // Microseconds for one call. It captures call(0) to call(sets - 1), in rounds until there are 8
  // calls or more, and takes the median of 15 replays, each timed after an untimed one.
  double microseconds(int sets, const std::function<void(int set)>& call) const;

 private:
  Owned<CUgraph> capture(int calls, int sets, const std::function<void(int)>& call) const;

  Owned<CUstream> stream_;
  Owned<CUevent> start_;
  Owned<CUevent> stop_;
};

}  // namespace lathe::tools
