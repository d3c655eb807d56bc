#include "ops/tooling/tuning.h"

#include <unistd.h>

#include <cmath>
#include <set>

#include "cache/files.h"
#include "ops/tooling/fields.h"
#include "ops/tooling/manifest.h"
#include "ops/tooling/tools.h"

namespace lathe::tooling {
namespace {

constexpr const char* kExample = R"({"version": 1, "entries": []})";

// Its config must be the same at every size.
bool is_batch_invariant(const ops::Spec& spec) {
  const auto is_named = [](const ops::Field& field) {
    return field.name == std::string_view("batch_invariant");
  };
  return std::ranges::any_of(spec.op->fields, is_named) && spec["batch_invariant"] != 0;
}

// Returns why it is passed over, or nothing.
std::string read_entry(const Json& entry, jit::Tuning& tuning) {
  check_keys(entry, {"target", "problem", "config", "us", "planner_us"});
  const jit::Architecture& architecture = jit::architecture_named(text_at(entry, "target"));
  ops::Spec spec{};
  at_place("problem", [&] { spec = problem_of(entry.value("problem", Json())); });
  if (entry.value("config", Json()).is_null()) return "";
  const std::string config = text_at(entry, "config");
  if (is_batch_invariant(spec)) return "a batch-invariant problem cannot be tuned";
  try {
    spec.op->plan(spec, jit::typical_target(architecture), config.c_str());
  } catch (const Error& error) {
    return error.what();
  }
  tuning.emplace(spec.op->canonical(spec).entry(),
                 jit::Tuned{&architecture, spec.rounded_sizes(), config});
  return "";
}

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

// Gives the run-time integers from `field` on each of the sizes, with a product of up to `room`.
void add_problems(ops::Spec spec, std::size_t field, std::int64_t room,
                  const std::set<std::int64_t>& sizes, std::vector<ops::Spec>& problems) {
  if (field == spec.values.size()) return problems.push_back(spec);
  const ops::Field& next = spec.op->fields[field];
  if (!next.run_time || next.kind != ops::Field::Kind::integer || next.most_tuned == 1)
    return add_problems(spec, field + 1, room, sizes, problems);
  for (const std::int64_t size : sizes) {
    spec.values[field] = size;
    if (size <= std::min(room, next.most_tuned))
      add_problems(spec, field + 1, room / size, sizes, problems);
  }
}

Json measure(jit::Runtime& runtime, const ops::Spec& spec, int device) {
  constexpr double kLeastGain = 0.98;  // less is noise
  const Json problem = problem_json(spec);
  const std::string text = problem.dump();
  const Json report = bench(runtime, {sizeof(lathe_bench_args), text.c_str(), nullptr, 1, device});
  // The sweep times the planner's choice again, now that the card's clock has settled.
  double planner_us = report["us"];
  const Json* best = nullptr;
  for (const Json& result : report["sweep"]) {
    if (result["correct"] != true)
      fail(LATHE_ERROR_INTERNAL, "config ", result["config"], " gave a wrong result for ", text);
    if (result["config"] == report["config"]) planner_us = result["us"];
    if (best == nullptr) best = &result;
  }
  const bool gains = best != nullptr && (*best)["us"] < kLeastGain * planner_us;
  const auto rounded = [](double us) { return std::round(us * 100) / 100; };
  return {{"target", report["target"]},
          {"problem", problem},
          {"config", gains ? (*best)["config"] : Json()},
          {"us", rounded(gains ? (*best)["us"].get<double>() : planner_us)},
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

// With a line for each entry.
void write_tuning(const std::filesystem::path& path, const Json& report) {
  std::string lines;
  for (const Json& entry : report["entries"]) append_item(lines, "\n  " + entry.dump(), ",");
  try {
    cache::write_file_atomically(path, concat("{\"version\":", report["version"], ",\"gpu\":",
                                              report["gpu"], ",\"entries\":[", lines, "\n]}\n"));
  } catch (const std::system_error& error) {
    fail(LATHE_ERROR_FILE, error.what());
  }
}

}  // namespace

jit::Tuning read_tuning(jit::Binaries& binaries) {
  const std::filesystem::path& path = binaries.settings().tuning;
  jit::Tuning tuning;
  if (path.empty()) return tuning;
  at_place(path, [&] {
    const Json document = parse_document(read_document({path.c_str(), nullptr}));
    check_version(document, kTuningVersion, kExample);
    check_keys(document, {"version", "gpu", "entries"});
    if (!document.contains("version") || !document.contains("entries"))
      reject("it needs \"version\" and \"entries\", as in ", kExample);
    std::size_t index = 0;
    for_each_at(document, "entries", [&](const Json& entry) {
      const std::string reason = read_entry(entry, tuning);
      if (!reason.empty())
        binaries.log(LATHE_LOG_WARNING,
                     concat(path.string(), ": entries[", index, "] is passed over: ", reason));
      ++index;
    });
  });
  return tuning;
}

Json tune(jit::Runtime& runtime, const lathe_tune_args& args) {
  // So that the file stays within the size that can be read.
  constexpr std::size_t kMaxProblems = 1500;
  const std::filesystem::path output = args.output == nullptr ? "" : writable_file(args.output);
  const std::set<std::int64_t> sizes = sizes_of(args);
  const Manifest manifest = read_manifests(args.manifests, args.manifest_count);
  const auto ordinal = static_cast<int>(std::clamp<std::int64_t>(args.device, -1, INT32_MAX));
  const jit::Device& device = jit::device_at(ordinal);
  std::vector<ops::Spec> problems;
  std::set<std::string> seen;
  for (const ops::Spec& spec : manifest.specs) {
    if (!spec.config.empty() || is_batch_invariant(spec) ||
        !seen.insert(spec.op->canonical(spec).entry()).second ||
        spec.op->configs(spec, *device.target().architecture).size() < 2) {
      continue;
    }
    add_problems(spec, 0, *sizes.rbegin(), sizes, problems);
    if (problems.size() > kMaxProblems)
      reject("there are over ", kMaxProblems, " problems to time; give fewer sizes");
  }

  Json entries = Json::array();
  for (const ops::Spec& spec : problems) {
    entries.push_back(measure(runtime, spec, ordinal));
    if (args.progress != nullptr && args.progress(args.progress_user, std::ssize(entries),
                                                  std::ssize(problems), spec.op->name) != 0)
      break;
  }
  Json report{{"version", kTuningVersion}, {"gpu", device.name}, {"entries", entries}};
  if (args.output != nullptr && entries.size() == problems.size()) write_tuning(output, report);
  return report;
}

}  // namespace lathe::tooling
