// Times every legal config of the manifests' problems, for a tuning file.
#include <unistd.h>

#include <cmath>
#include <set>

#include "ops/core/planning.h"
#include "tools/documents/fields.h"
#include "tools/documents/manifest.h"
#include "tools/documents/tuning.h"
#include "tools/tools.h"

namespace lathe::tools {
namespace {

std::set<std::int64_t> sizes_of(const lathe_tune_args& args) {
  constexpr std::int64_t kMostByDefault = 8192;
  constexpr std::int64_t kMost = 1 << 20;
  if (args.sizes == nullptr && args.size_count > 0) reject("sizes is null");
  std::set<std::int64_t> sizes(args.sizes, args.sizes + args.size_count);
  for (std::int64_t size = 1; args.size_count == 0 && size <= kMostByDefault; size *= 2)
    sizes.insert(size);
  if (*sizes.begin() < 1 || *sizes.rbegin() > kMost) reject("sizes must be from 1 to ", kMost);
  return sizes;
}

// Gives the op's sizes from field `index` on each of these values, with a product of up to `room`.
void add_problems(const ops::Op& op, std::vector<std::int64_t> values, std::size_t index,
                  std::int64_t room, const std::set<std::int64_t>& sizes,
                  std::vector<ops::Problem>& problems) {
  if (index == values.size()) return problems.push_back({op, values});
  const Field& field = op.fields[index];
  if (field.role != Field::Role::size || field.most_tuned <= 1)
    return add_problems(op, values, index + 1, room, sizes, problems);
  for (const std::int64_t size : sizes) {
    values[index] = size;
    if (size <= std::min(room, field.most_tuned))
      add_problems(op, values, index + 1, room / size, sizes, problems);
  }
}

Json measure(ops::Context& context, const ops::Problem& timed, int device) {
  constexpr double kLeastGain = 0.98;  // less is noise
  const Json problem = problem_json(timed);
  const std::string text = problem.dump();
  const Json report = bench(context, {sizeof(lathe_bench_args), text.c_str(), nullptr, 1, device});
  // The sweep times the planner's choice again, now that the card's clock has settled.
  double planner_us = time_in_a_model(report);
  const Json* best = nullptr;
  for (const Json& result : report["sweep"]) {
    if (result["correct"] != true)
      fail(LATHE_ERROR_INTERNAL, "config ", result["config"], " gave a wrong result for ", text);
    if (result["config"] == report["config"]) planner_us = time_in_a_model(result);
    if (best == nullptr) best = &result;
  }
  const bool gains = best != nullptr && time_in_a_model(*best) < kLeastGain * planner_us;
  const double us = gains ? time_in_a_model(*best) : planner_us;
  const auto rounded = [](double value) { return std::round(value * 100) / 100; };
  return {{"target", report["target"]},
          {"problem", problem},
          {"config", gains ? (*best)["config"] : Json()},
          {"gain", rounded(1 - us / planner_us)},
          {"us", rounded(us)},
          {"planner_us", rounded(planner_us)}};
}

// Behind any link, which stays. It is checked before the long wait.
std::filesystem::path writable_file(const char* name) {
  std::error_code error;
  std::filesystem::path path =
      std::filesystem::weakly_canonical(std::filesystem::current_path() / name, error);
  const bool exists = std::filesystem::exists(name, error);
  if (exists && !std::filesystem::is_regular_file(name, error))
    reject("cannot write ", name, ": it is no plain file");
  if ((exists && ::access(name, W_OK) != 0) || ::access(path.parent_path().c_str(), W_OK) != 0)
    reject("cannot write ", name, ": ", std::generic_category().message(errno));
  return path;
}

}  // namespace

Json tune(ops::Context& context, const lathe_tune_args& args) {
  // So that the file stays within the size that can be read.
  constexpr std::size_t kMaxTimed = 1500;
  const std::filesystem::path output = args.output == nullptr ? "" : writable_file(args.output);
  const std::set<std::int64_t> sizes = sizes_of(args);
  const Manifest manifest = read_manifests(args.manifests, args.manifest_count);
  const auto ordinal = static_cast<int>(std::clamp<std::int64_t>(args.device, -1, INT32_MAX));
  const jit::Device& device = jit::device_at(ordinal);
  std::vector<ops::Problem> problems;
  std::set<std::string> seen;
  for (const auto& [problem, config] : manifest.entries) {
    if (!config.empty() || problem.has_flag("batch_invariant", true) ||
        !seen.insert(problem.entry()).second ||
        ops::legal_configs(problem, *device.target().architecture, context.tunings).size() < 2) {
      continue;
    }
    add_problems(problem.op(), problem.values(), 0, *sizes.rbegin(), sizes, problems);
    if (problems.size() > kMaxTimed)
      reject("there are over ", kMaxTimed, " problems to time; give fewer sizes");
  }

  Json entries = Json::array();
  for (const ops::Problem& problem : problems) {
    entries.push_back(measure(context, problem, ordinal));
    if (args.progress != nullptr && args.progress(args.progress_user, std::ssize(entries),
                                                  std::ssize(problems), problem.op().name) != 0)
      break;
  }
  Json report{{"version", kTuningVersion}, {"gpu", device.name}, {"entries", entries}};
  if (args.output != nullptr && entries.size() == problems.size()) write_tuning(output, report);
  return report;
}

}  // namespace lathe::tools
