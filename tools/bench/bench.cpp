#include <chrono>
#include <limits>
#include <optional>
#include <sstream>
#include <thread>

#include "base/error.h"
#include "base/parallel.h"
#include "ops/core/config_text.h"
#include "ops/core/planning.h"
#include "tools/bench/bench_data.h"
#include "tools/bench/floor.h"
#include "tools/bench/producer.h"
#include "tools/documents/fields.h"
#include "tools/documents/manifest.h"
#include "tools/tools.h"

namespace lathe::tools {
namespace {

// Copies overwrite the inputs, so this comes last.
double time_floor(jit::Runtime& runtime, const jit::DeviceScope& scope, const Timer& timer,
                  const BenchData& data, const Workload& workload) {
  const int copies = workload.only_reads ? 0 : 1;
  const auto words = ceil_div<u64>(workload.least_bytes, u64{kWordBytes} << copies);
  double best = std::numeric_limits<double>::infinity();
  for (const auto& config : floor_configs(!workload.only_reads)) {
    jit::ReadyLaunch copy = runtime.ready(floor_launch(config, words), scope);
    best = std::min(best, timer.microseconds(data.sets(), [&](int set) {
      char* memory = data.set_memory(set);
      const auto params =
          floor_params(config, words, memory, memory + copies * data.set_bytes() / 2);
      copy(&params, timer.stream());
    }));
  }
  return best;
}

}  // namespace

double time_in_a_model(const Json& result) {
  return result.value("after_producer_us", result["us"].get<double>());
}

Json bench(ops::Context& context, const lathe_bench_args& args) {
  jit::Runtime& runtime = context.runtime;
  const ops::Problem problem = parse_problem(args.problem);
  const jit::Device& device = jit::device_at(args.device);
  const jit::DeviceScope scope(device);
  const jit::Target target = device.target();

  // The first is the one asked for.
  const ops::Decision served = ops::decide(problem, target, context.tunings, nullptr);
  const std::string unforced = ops::config_text(problem.op(), served.config);
  std::vector<std::string> configs;
  std::istringstream named(args.config == nullptr ? unforced : args.config);
  while (named.good()) std::getline(named, configs.emplace_back(), ';');
  if (args.sweep != 0) {
    std::ranges::copy(ops::legal_configs(problem, *target.architecture, context.tunings),
                      std::back_inserter(configs));
  }
  std::vector<ops::Plan> plans;
  std::size_t workspace_bytes = served.plan.workspace_bytes;
  for (const std::string& config : configs) {
    plans.push_back(ops::forced_decision(problem, target, config.c_str()).plan);
    workspace_bytes = std::max(workspace_bytes, plans.back().workspace_bytes);
  }

  const Workload workload = workload_of(problem);
  const BenchData data(workload);
  const DeviceMemory workspace(workspace_bytes);
  run_in_parallel(plans.size(), usable_cores(), [&](std::size_t i) {
    const jit::DeviceScope helper_scope(device);
    for (const jit::Launch& launch : plans[i].launches()) runtime.ready(launch, helper_scope);
  });

  const Timer timer;
  std::optional<Producer> producer;
  std::vector<Json> results;
  std::chrono::steady_clock::duration last_load{};
  for (const std::string& config : configs) {
    const auto views = [&](int set) {
      return Views{workload.buffers, data.buffers(set), workspace.data(), workspace_bytes,
                   config == unforced ? nullptr : config.c_str()};
    };
    const auto restart = [&](int set) {
      const std::vector<Invocation> calls = workload.restart(views(set));
      for (const Invocation& call : calls) call.launch(context, nullptr);
      return !calls.empty();
    };
    data.poison_outputs();
    for (int set = 0; set < data.sets(); ++set) restart(set);
    // After a tenth of a second at full load, an H100 runs 8% slower, which would favour the first.
    std::this_thread::sleep_for(last_load);
    const auto start = std::chrono::steady_clock::now();
    const auto call = [&](int set) { workload.call(views(set)).launch(context, timer.stream()); };
    const double time = timer.microseconds(data.sets(), call);
    Json& result = results.emplace_back(Json{{"config", config}, {"us", time}});
    if (results.size() == 1 && time < kShortCall)
      producer.emplace(runtime, scope, timer, data, workload);
    if (producer) {
      for (int set = 0; set < data.sets(); ++set) restart(set);
      result["after_producer_us"] = producer->microseconds_behind(call);
    }
    last_load = std::chrono::steady_clock::now() - start;
    if (restart(0)) workload.call(views(0)).launch(context, nullptr);
    const Accuracy accuracy = data.check_outputs();
    result.update({{"error", accuracy.error}, {"correct", accuracy.correct}});
  }

  Json report{{"problem", problem_json(problem)},
              {"gpu", device.name},
              {"target", target.architecture->name},
              {"bytes", workload.least_bytes},
              {"sets", data.sets()},
              {"floor_us", time_floor(runtime, scope, timer, data, workload)}};
  report.update(results.front());
  if (results.size() > 1) {
    results.erase(results.begin());
    std::sort(results.begin(), results.end(),
              [](const Json& a, const Json& b) { return time_in_a_model(a) < time_in_a_model(b); });
    report["sweep"] = results;
  }
  return report;
}

}  // namespace lathe::tools
