#include <algorithm>

#include "api/border.h"
#include "jit/user_kernel.h"

using lathe::api::checked;
using lathe::api::guarded;
using lathe::api::required;

struct lathe_kernel : lathe::jit::UserKernel {
  using UserKernel::UserKernel;
};

lathe_status lathe_kernel_create(lathe_context* context, const lathe_template* source,
                                 lathe_stream stream, lathe_kernel** kernel) {
  return guarded("kernel_create", [&] {
    required(kernel, "kernel") = nullptr;
    *kernel =
        new lathe_kernel(required(context, "context").runtime, checked(source, "source"), stream);
  });
}

void lathe_kernel_destroy(lathe_kernel* kernel) { delete kernel; }

lathe_status lathe_kernel_parameters(lathe_kernel* kernel, lathe_stream stream, size_t* sizes,
                                     size_t capacity, size_t* count) {
  return guarded("kernel_parameters", [&] {
    const std::vector<std::size_t> found = required(kernel, "kernel").parameter_sizes(stream);
    required(count, "count") = found.size();
    if (capacity > 0)
      std::copy_n(found.begin(), std::min(capacity, found.size()), &required(sizes, "sizes"));
  });
}

lathe_status lathe_kernel_launch(lathe_kernel* kernel, const lathe_launch_args* args,
                                 lathe_stream stream) {
  return guarded("kernel_launch",
                 [&] { required(kernel, "kernel").launch(checked(args, "args"), stream); });
}
