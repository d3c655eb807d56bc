#include <chrono>
#include <limits>
#include <sstream>
#include <thread>

#include "jit/error.h"
#include "ops/tooling/bench_data.h"
#include "ops/tooling/fields.h"
#include "ops/tooling/floor.h"
#include "ops/tooling/manifest.h"
#include "ops/tooling/parallel.h"
#include "ops/tooling/timer.h"
#include "ops/tooling/tools.h"

namespace lathe::tooling {
namespace {

// Copies overwrite the inputs, so this comes last.
double time_floor(jit::Runtime& runtime, const jit::DeviceScope& scope, const Timer& timer,
                  const BenchData& data, const ops::Workload& workload) {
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

Json bench(jit::Runtime& runtime, const lathe_bench_args& args) {
  const ops::Spec spec = parse_problem(args.problem);
  const jit::Device& device = jit::device_at(args.device);
  const jit::DeviceScope scope(device);
  const jit::Target target = device.target();

  // The first is the one asked for.
  const std::vector<std::string> legal = spec.op->configs(spec, *target.architecture);
  std::vector<std::string> configs;
  std::istringstream named(args.config == nullptr ? legal.front() : args.config);
  while (named.good()) std::getline(named, configs.emplace_back(), ';');
  if (args.sweep != 0) configs.insert(configs.end(), legal.begin(), legal.end());
  std::vector<ops::Plan> plans;
  std::size_t workspace_bytes = spec.op->plan(spec, target, nullptr).workspace_bytes;
  for (const std::string& config : configs) {
    plans.push_back(spec.op->plan(spec, target, config.c_str()));
    workspace_bytes = std::max(workspace_bytes, plans.back().workspace_bytes);
  }

  const ops::Workload workload = spec.op->workload(spec);
  const BenchData data(workload);
  const DeviceMemory workspace(workspace_bytes);
  run_in_parallel(plans.size(), usable_cores(), [&](std::size_t i) {
    const jit::DeviceScope helper_scope(device);
    for (const jit::Launch& launch : plans[i].launches()) runtime.ready(launch, helper_scope);
  });

  const Timer timer;
  std::vector<Json> results;
  std::chrono::steady_clock::duration last_load{};
  for (const std::string& config : configs) {
    const bool is_planners = config == legal.front() && runtime.tuning().empty();
    const auto call_on = [&](const auto& function, int set, CUstream stream = nullptr) {
      function({runtime, data.buffers(set), workspace.data(), workspace_bytes,
                is_planners ? nullptr : config.c_str(), stream});
    };
    data.poison_outputs();
    for (int set = 0; workload.restart && set < data.sets(); ++set) call_on(workload.restart, set);
    // After a tenth of a second at full load, an H100 runs 8% slower, which would favour the first.
    std::this_thread::sleep_for(last_load);
    const auto start = std::chrono::steady_clock::now();
    const double time = timer.microseconds(
        data.sets(), [&](int set) { call_on(workload.run, set, timer.stream()); });
    last_load = std::chrono::steady_clock::now() - start;
    if (workload.restart) {
      call_on(workload.restart, 0);
      call_on(workload.run, 0);
    }
    const Accuracy accuracy = data.check_outputs();
    results.push_back({{"config", config},
                       {"us", time},
                       {"error", accuracy.error},
                       {"correct", accuracy.correct}});
  }

  Json report{{"problem", problem_json(spec)},
              {"gpu", device.name},
              {"target", target.architecture->name},
              {"bytes", workload.least_bytes},
              {"sets", data.sets()},
              {"floor_us", time_floor(runtime, scope, timer, data, workload)}};
  report.update(results.front());
  if (results.size() > 1) {
    results.erase(results.begin());
    std::sort(results.begin(), results.end(),
              [](const Json& a, const Json& b) { return a["us"] < b["us"]; });
    report["sweep"] = results;
  }
  return report;
}

}  // namespace lathe::tooling
