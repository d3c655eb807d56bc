#include "tools/documents/tuning.h"

#include <bit>

#include "cache/files.h"
#include "ops/core/planning.h"
#include "tools/documents/fields.h"
#include "tools/documents/manifest.h"

namespace lathe::tools {

std::span<const jit::Header> embedded_tuning_files();

namespace {

constexpr const char* kExample = R"({"version": 2, "entries": []})";

// Leaves a range's first number in the problem.
ops::Tuned::Range take_range(const Field& size, Json& problem) {
  Json& value = problem.emplace(size.name, size.fallback).first.value();
  if (!value.is_array()) {
    const auto most = static_cast<std::int64_t>(std::bit_ceil<u64>(parse_value(size, value)));
    return {&size, most / 2 + 1, most};
  }
  if (value.size() != 2 || parse_value(size, value[0]) > parse_value(size, value[1]))
    reject("\"", size.name, "\" must be a number or [least, most], got ", excerpt(value));
  const ops::Tuned::Range range{&size, parse_value(size, value[0]), parse_value(size, value[1])};
  value = range.least;
  return range;
}

ops::Problem read_problem(Json problem, std::vector<ops::Tuned::Range>& ranges) {
  if (problem.is_object() && problem.contains("op")) {
    for (const Field& field : op_named(problem["op"]).fields) {
      if (field.role == Field::Role::size && field.kind == Field::Kind::integer)
        ranges.push_back(take_range(field, problem));
    }
  }
  return problem_of(problem);
}

// Returns why it is passed over, or nothing.
std::string read_entry(const Json& entry, ops::Tuning& tuning) {
  check_keys(entry, {"target", "problem", "config", "gain", "us", "planner_us"});
  const jit::Architecture& architecture = jit::architecture_named(text_at(entry, "target"));
  ops::Tuned tuned;
  const ops::Problem problem = at_place(
      "problem", [&] { return read_problem(entry.value("problem", Json()), tuned.ranges); });
  if (entry.value("config", Json()).is_null()) return "";
  tuned.config = text_at(entry, "config");
  if (problem.has_flag("batch_invariant", true)) return "a batch-invariant problem cannot be tuned";
  try {
    ops::forced_decision(problem, jit::typical_target(architecture), tuned.config.c_str());
  } catch (const Error& error) {
    return error.what();
  }
  tuning.add(problem, architecture, std::move(tuned));
  return "";
}

template <class Warn>
void read_entries(std::string_view text, ops::Tuning& tuning, const Warn& warn) {
  const Json document = parse_document(text);
  check_version(document, kTuningVersion, kExample);
  check_keys(document, {"version", "gpu", "entries"});
  if (!document.contains("version") || !document.contains("entries"))
    reject("it needs \"version\" and \"entries\", as in ", kExample);
  std::size_t index = 0;
  for_each_at(document, "entries", [&](const Json& entry) {
    const std::string reason = read_entry(entry, tuning);
    if (!reason.empty()) warn(concat("entries[", index, "] is passed over: ", reason));
    ++index;
  });
}

ops::Tuning read_shipped() {
  ops::Tuning tuning;
  for (const jit::Header& file : embedded_tuning_files()) {
    read_entries(file.text, tuning, [&](const std::string& warning) {
      fail(LATHE_ERROR_INTERNAL, "config/tuning/", file.name, ": ", warning);
    });
  }
  return tuning;
}

}  // namespace

ops::Tuning read_tuning(jit::Binaries& binaries) {
  const std::filesystem::path& path = binaries.settings().tuning;
  ops::Tuning tuning;
  if (path.empty()) return tuning;
  at_place(path, [&] {
    read_entries(read_document({path.c_str(), nullptr}), tuning, [&](const std::string& warning) {
      binaries.log(LATHE_LOG_WARNING, concat(path.string(), ": ", warning));
    });
  });
  return tuning;
}

const ops::Tuning& shipped_tuning() {
  static const auto& tuning = *new ops::Tuning(read_shipped());
  return tuning;
}

void write_tuning(const std::filesystem::path& path, const Json& document) {
  std::string lines;
  for (const Json& entry : document["entries"]) append_item(lines, "\n  " + entry.dump(), ",");
  try {
    cache::write_file_atomically(path, concat("{\"version\":", document["version"], ",\"gpu\":",
                                              document["gpu"], ",\"entries\":[", lines, "\n]}\n"));
  } catch (const std::system_error& error) {
    fail(LATHE_ERROR_FILE, error.what());
  }
}

}  // namespace lathe::tools
