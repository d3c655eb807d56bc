#include "tools/bench/workload.h"

#include <algorithm>

#include "ops/registry.h"

namespace lathe::tools {
namespace {

const Field* key_for(const ops::Op& op, std::string_view argument) {
  const auto found = std::ranges::find_if(op.fields, [&](const Field& field) {
    return field.name == argument || (field.alias != nullptr && field.alias == argument);
  });
  return found == op.fields.end() ? nullptr : &*found;
}

}  // namespace

Invocation& Invocation::complete(const ops::Problem& problem, const Views& views) {
  using Role = ops::Argument::Role;
  for (const auto& argument : op_->arguments) {
    const auto set = [&](auto value) {
      argument.member.set(args(), static_cast<std::int64_t>(value));
    };
    const Field* key = key_for(*op_, argument.member.name);
    if (argument.role == Role::config) set(reinterpret_cast<std::intptr_t>(views.config));
    if (argument.role == Role::workspace) set(reinterpret_cast<std::intptr_t>(views.workspace));
    if (argument.role == Role::workspace_bytes) set(views.workspace_bytes);
    if (argument.role == Role::flag && key != nullptr) set(problem[*key]);
    for (std::size_t word = 0; key != nullptr && word < argument.words.size(); ++word) {
      if (argument.words[word] == key->word_for(problem[*key])) set(word);
    }
  }
  return *this;
}

Workload workload_of(const ops::Problem& problem) {
#define LATHE_WORKLOAD(name, Description, ...)                            \
  if (problem.op().index == static_cast<std::size_t>(ops::OpIndex::name)) \
    return workload_for<Description>(problem, problem.box().as<Description::Problem>());
  LATHE_OPS(LATHE_WORKLOAD)
#undef LATHE_WORKLOAD
  fail(LATHE_ERROR_INTERNAL, problem.op().name, " is not in the registry");
}

}  // namespace lathe::tools
