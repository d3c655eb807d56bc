#include "base/error.h"
#include "jit/nvrtc.h"
#include "ops/core/config_text.h"
#include "ops/core/planning.h"
#include "tools/documents/fields.h"
#include "tools/documents/manifest.h"
#include "tools/tools.h"

namespace lathe::tools {
namespace {

const char* name_of(ops::Origin origin) {
  if (origin == ops::Origin::forced) return "forced";
  if (origin == ops::Origin::own_tuning) return "tuned";
  return origin == ops::Origin::shipped_tuning ? "shipped" : "rule";
}

jit::Target choose_target(const char* name) {
  if (name != nullptr) return jit::typical_target(jit::architecture_named(name));
  try {
    return jit::devices().front().target();
  } catch (const Error& error) {
    fail(error.status(), "with no GPU, name a target, such as --target sm_90 (", error.what(), ")");
  }
}

Json describe_launch(jit::Binaries& binaries, const lathe_explain_args& args,
                     const jit::Launch& launch, const jit::Architecture& architecture) {
  const jit::Source source = jit::render(launch.kernel, architecture);
  Json described{{"name", source.name},
                 {"key", source.key().hex()},
                 {"grid", launch.blocks},
                 {"block", launch.kernel.threads},
                 {"cluster", launch.kernel.cluster},
                 {"shared_bytes", launch.kernel.shared_bytes}};
  if (args.plan_only == 0) {
    const int driver_major = args.target == nullptr ? jit::driver().major() : jit::kAnyDriver;
    const cache::Entry entry = binaries.bake(source, driver_major).entry;
    described["registers"] = entry.resources.registers;
    described["spill_bytes"] = entry.resources.spill_bytes;
    described["stack_bytes"] = entry.resources.stack_bytes;
    described["cubin_bytes"] = entry.binary.size();
    described["compiler"] = entry.compiler.text();
  }
  if (args.source != 0) {
    described["options"] = source.options;
    described["source"] = source.text;
    for (const jit::Header& header : source.headers)
      described["headers"][header.name] = header.text;
  }
  return described;
}

}  // namespace

Json explain(ops::Context& context, const lathe_explain_args& args) {
  const ops::Problem problem = parse_problem(args.problem);
  const jit::Target target = choose_target(args.target);
  const jit::Architecture& architecture = *target.architecture;
  const ops::Decision decision = ops::decide(problem, target, context.tunings, args.config);
  Json kernels = Json::array();
  for (const jit::Launch& launch : decision.plan.launches())
    kernels.push_back(describe_launch(context.runtime.binaries(), args, launch, architecture));
  return {{"problem", problem_json(problem)},
          {"target", architecture.name},
          {"sm_count", target.sm_count},
          {"config", ops::config_text(problem.op(), decision.config)},
          {"origin", name_of(decision.origin)},
          {"workspace_bytes", decision.plan.workspace_bytes},
          {"kernels", kernels},
          {"configs", ops::legal_configs(problem, architecture, context.tunings)}};
}

}  // namespace lathe::tools
