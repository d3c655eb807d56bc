#include "jit/error.h"
#include "jit/nvrtc.h"
#include "ops/common/serving.h"
#include "ops/tooling/fields.h"
#include "ops/tooling/manifest.h"
#include "ops/tooling/tools.h"

namespace lathe::tooling {
namespace {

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

Json explain(jit::Runtime& runtime, const lathe_explain_args& args) {
  const ops::Spec spec = parse_problem(args.problem);
  const jit::Target target = choose_target(args.target);
  const char* config = args.config != nullptr
                           ? args.config
                           : ops::tuned_config(runtime.tuning(), spec.op->canonical(spec), target);
  const ops::Plan plan = spec.op->plan(spec, target, config);
  const std::vector<std::string> configs = spec.op->configs(spec, *target.architecture);
  Json kernels = Json::array();
  for (const jit::Launch& launch : plan.launches()) {
    kernels.push_back(describe_launch(runtime.binaries(), args, launch, *target.architecture));
  }
  return {{"problem", problem_json(spec)},
          {"target", target.architecture->name},
          {"sm_count", target.sm_count},
          {"config", config == nullptr ? configs.front() : config},
          {"workspace_bytes", plan.workspace_bytes},
          {"kernels", kernels},
          {"configs", configs}};
}

}  // namespace lathe::tooling
