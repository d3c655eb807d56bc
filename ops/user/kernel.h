// A user's template, loaded wherever it has been launched.
#pragma once

#include <map>
#include <mutex>

#include "jit/runtime.h"
#include "ops/user/template.h"

namespace lathe::user {

class Kernel {
 public:
  Kernel(jit::Runtime& runtime, const lathe_template& source, CUstream stream);

  void launch(const lathe_launch_args& args, CUstream stream);

 private:
  struct Loaded {
    CUfunction function = nullptr;
    // What its attributes allow.
    unsigned cluster = 0;
    unsigned shared_bytes = 0;
  };

  CUfunction function_for(const jit::DeviceScope& scope, unsigned cluster, unsigned shared_bytes);

  jit::Runtime& runtime_;
  const Template template_;
  std::mutex mutex_;
  std::map<unsigned long long, Loaded> loaded_;  // by CUDA context
};

}  // namespace lathe::user
