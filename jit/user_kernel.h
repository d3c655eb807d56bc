// A user's template, loaded wherever it has been launched.
#pragma once

#include <map>
#include <mutex>

#include "jit/runtime.h"
#include "jit/user_template.h"

namespace lathe::jit {

class UserKernel {
 public:
  UserKernel(Runtime& runtime, const lathe_template& source, CUstream stream);

  void launch(const lathe_launch_args& args, CUstream stream);
  std::vector<std::size_t> parameter_sizes(CUstream stream);

 private:
  struct Loaded {
    CUfunction function = nullptr;
    // What its attributes allow.
    unsigned cluster = 0;
    unsigned shared_bytes = 0;
  };

  CUfunction function_for(const DeviceScope& scope, unsigned cluster, unsigned shared_bytes);

  Runtime& runtime_;
  const UserTemplate template_;
  std::mutex mutex_;
  std::map<unsigned long long, Loaded> loaded_;  // by CUDA context
};

}  // namespace lathe::jit
