// Each op's three functions, from the registry, and those of lathe/ops.h.
#include "api/border.h"
#include "ops/registry.h"

namespace lathe::api {
namespace {

// Out of line, so that a call with this release's struct does not pay for the copy's stack.
template <class Use>
[[gnu::noinline]] void use_copy(const ops::Op& op, const void* args, const Use& use) {
  alignas(std::max_align_t) std::array<std::byte, kMaxStructBytes> whole;
  copy_struct(args, "args", whole.data(), op.args_bytes);
  use(op, whole.data());
}

// Calls use(op, its whole struct).
template <class Use>
lathe_status with_args(std::size_t index, const void* args, const Use& use) {
  const ops::Op* op = nullptr;
  try {
    const auto all = ops::registry();
    if (index >= all.size()) reject("op must be from 0 to ", all.size() - 1);
    op = all[index];
    if (struct_size_of(args, "args") == op->args_bytes) [[likely]] {
      use(*op, args);
    } else {
      use_copy(*op, args, use);
    }
    return LATHE_OK;
  } catch (...) {
    return record_failure(op == nullptr ? "op" : op->name);
  }
}

lathe_status launch(std::size_t index, lathe_context* context, const void* args,
                    lathe_stream stream, size_t* needed) {
  return with_args(index, args, [&](const ops::Op& op, const void* whole) {
    ops::launch(required(context, "context"), op, whole, stream, needed);
  });
}

lathe_status prepare(std::size_t index, lathe_context* context, const void* args, int64_t most,
                     lathe_stream stream) {
  return with_args(index, args, [&](const ops::Op& op, const void* whole) {
    ops::prepare(required(context, "context"), op, whole, most, stream);
  });
}

lathe_status workspace_size(std::size_t index, lathe_context* context, const void* args,
                            int64_t most, lathe_stream stream, size_t* bytes) {
  if (bytes != nullptr) *bytes = 0;
  return with_args(index, args, [&](const ops::Op& op, const void* whole) {
    size_t& size = required(bytes, "bytes");
    size = ops::workspace_size(required(context, "context"), op, whole, most, stream);
  });
}

}  // namespace
}  // namespace lathe::api

namespace api = lathe::api;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define LATHE_INDEX(name) static_cast<std::size_t>(lathe::ops::OpIndex::name)
#define LATHE_EXPORT(name, Description, ...)                                                     \
  lathe_status lathe_##name(lathe_context* context, const lathe::Description::Args* args,        \
                            lathe_stream stream) {                                               \
    return api::launch(LATHE_INDEX(name), context, args, stream, nullptr);                       \
  }                                                                                              \
  lathe_status lathe_##name##_prepare(lathe_context* context,                                    \
                                      const lathe::Description::Args* args, int64_t most,        \
                                      lathe_stream stream) {                                     \
    return api::prepare(LATHE_INDEX(name), context, args, most, stream);                         \
  }                                                                                              \
  lathe_status lathe_##name##_workspace_size(lathe_context* context,                             \
                                             const lathe::Description::Args* args, int64_t most, \
                                             lathe_stream stream, size_t* bytes) {               \
    return api::workspace_size(LATHE_INDEX(name), context, args, most, stream, bytes);           \
  }
// NOLINTEND(bugprone-macro-parentheses)

LATHE_OPS(LATHE_EXPORT)

lathe_status lathe_op_launch(lathe_context* context, int32_t op, const void* args,
                             lathe_stream stream, size_t* needed) {
  if (needed != nullptr) *needed = 0;
  return api::launch(op, context, args, stream, needed);
}

lathe_status lathe_op_output(int32_t op, const void* args, int32_t argument, lathe_output* output) {
  return api::with_args(op, args, [&](const lathe::ops::Op& known, const void* whole) {
    api::fill_in(output, "output", lathe::ops::Output::describe(known, whole, argument));
  });
}

lathe_status lathe_beam_slot_size(int32_t beams, int32_t max_length, size_t* bytes) {
  return api::guarded("beam_slot_size", [&] {
    api::required(bytes, "bytes") = lathe::beam::checked_layout(beams, max_length).bytes();
  });
}
