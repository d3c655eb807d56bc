#include "cli/reports.h"

#include <cstdio>
#include <iostream>
#include <set>

namespace lathe::cli {
namespace {

void print_line(const char* label, const std::string& text) {
  std::printf("%-10s %s\n", label, text.c_str());
}

std::string problem_text(const Json& problem) {
  std::string text = plain(problem["op"]);
  for (auto field = ++problem.begin(); field != problem.end(); ++field) {
    if (*field != false && *field != "none" && *field != 0)
      text += " " + field.key() + "=" + plain(*field);
  }
  return text;
}

void print_timing(const Json& result, double floor) {
  const double time = result["us"];
  std::printf("%10.2f us  %5.2f x floor  ", time, time / floor);
  if (result.contains("after_producer_us"))
    std::printf("%5.2f us behind a producer  ", result["after_producer_us"].get<double>());
  std::printf("%s%s\n", plain(result["config"]).c_str(),
              result["correct"].get<bool>() ? "" : "  WRONG RESULT");
}

}  // namespace

std::string plain(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_array()) return value.dump();
  std::string list;
  for (const Json& item : value) list += (list.empty() ? "" : ", ") + plain(item);
  return list;
}

void print_warmup(const Json& report) {
  std::set<std::string> shown;
  for (const Json& entry : report["entries"]) {
    if (entry.contains("error") && shown.insert(plain(entry["error"])).second) {
      std::cerr << "lathe: " << plain(entry["name"]) << ": " << plain(entry["error"]) << "\n";
    }
  }
  std::printf("%d kernels for %s in %s: %d compiled, %d already cached, %d failed (%.1f s)\n",
              report["kernels"].get<int>(), plain(report["targets"]).c_str(),
              plain(report["cache_dir"]).c_str(), report["compiled"].get<int>(),
              report["cached"].get<int>(), report["failed"].get<int>(),
              report["seconds"].get<double>());
}

std::string line_by_line(Json document, const char* list) {
  std::string items;
  for (const Json& item : document[list]) items += (items.empty() ? "\n  " : ",\n  ") + item.dump();
  document[list] = Json::array();
  std::string text = document.dump(-1, ' ', false, Json::error_handler_t::replace);
  return text.insert(text.rfind(']'), items + "\n") + "\n";
}

void print_check(const Json& report) {
  for (const Json& entry : report["entries"]) {
    if (entry["status"] == "missing")
      print_line("missing", plain(entry["name"]) + " for " + plain(entry["target"]));
  }
  std::printf("%d kernels for %s in %s: %d missing\n", report["kernels"].get<int>(),
              plain(report["targets"]).c_str(), plain(report["cache_dir"]).c_str(),
              report["missing"].get<int>());
}

void print_tune(const Json& report) {
  int tuned = 0;
  for (const Json& entry : report["entries"]) {
    if (entry["config"].is_null()) continue;
    ++tuned;
    std::printf("%10.2f us in place of %.2f  %s: %s\n", entry["us"].get<double>(),
                entry["planner_us"].get<double>(), problem_text(entry["problem"]).c_str(),
                plain(entry["config"]).c_str());
  }
  std::printf("%zu problems on %s: %d have a config that beats the planner's\n",
              report["entries"].size(), plain(report["gpu"]).c_str(), tuned);
}

void print_explain(const Json& report, bool with_configs) {
  print_line("problem", problem_text(report["problem"]));
  print_line("target", plain(report["target"]) + " with " + plain(report["sm_count"]) + " SMs");
  print_line("config", plain(report["config"]) + " (" + plain(report["origin"]) + ")");
  print_line("workspace", plain(report["workspace_bytes"]) + " bytes");
  for (const Json& kernel : report["kernels"]) {
    print_line("kernel", plain(kernel["name"]));
    print_line("  key", plain(kernel["key"]));
    print_line("  launch", plain(kernel["grid"]) + " blocks of " + plain(kernel["block"]) +
                               " threads, in clusters of " + plain(kernel["cluster"]));
    print_line("  shared", plain(kernel["shared_bytes"]) + " bytes");
    if (kernel.contains("registers")) {
      print_line("  thread", plain(kernel["registers"]) + " registers, " +
                                 plain(kernel["spill_bytes"]) + " bytes of spills, " +
                                 plain(kernel["stack_bytes"]) + " bytes of stack");
    }
    if (kernel.contains("source")) {
      std::cout << "\n" << plain(kernel["source"]) << "\n";
      for (auto header = kernel["headers"].begin(); header != kernel["headers"].end(); ++header) {
        std::cout << "// ==== " << header.key() << "\n" << plain(*header) << "\n";
      }
    }
  }
  if (with_configs) {
    for (const Json& config : report["configs"]) print_line("legal", plain(config));
  }
}

void print_bench(const Json& report) {
  const double floor = report["floor_us"];
  print_line("problem", problem_text(report["problem"]));
  print_line("gpu", plain(report["gpu"]));
  print_line("error", plain(report["error"]) + " (relative, against float64)");
  std::printf("%10.2f us  floor: the least bytes at %.0f GB/s\n", floor,
              report["bytes"].get<double>() / floor / 1000);
  print_timing(report, floor);
  if (!report.contains("sweep")) return;
  std::puts("every legal config:");
  for (const Json& result : report["sweep"]) print_timing(result, floor);
}

void print_cache(const Json& report) {
  const auto size = [](const Json& bytes) {
    return std::to_string((bytes.get<std::uint64_t>() + 1023) / 1024) + " KiB";
  };
  for (const Json& entry : report["entries"]) {
    if (entry["status"] == "ok") {
      std::printf("%-7s NVRTC %-5s %9s  %s\n", plain(entry["target"]).c_str(),
                  plain(entry["compiler"]).c_str(), size(entry["bytes"]).c_str(),
                  plain(entry["name"]).c_str());
    } else {
      print_line(plain(entry["status"]).c_str(), plain(entry.value("error", entry["path"])));
    }
  }
  print_line("Folder", plain(report["cache_dir"]) +
                           (report["exists"] == true ? "" : ", which does not exist"));
  if (report["removed"] != 0)
    print_line("Removed", plain(report["removed"]) + " files, " + size(report["removed_bytes"]));
  print_line("Kernels",
             plain(report["kernels"]) + " whole, " + plain(report["damaged"]) + " damaged");
  print_line("Size", size(report["bytes"]) + (report["max_bytes"].is_null()
                                                  ? ", with no limit"
                                                  : " of " + size(report["max_bytes"])));
  for (const auto& [label, key] : {std::pair{"Ops", "ops"}, {"Targets", "targets"}}) {
    Json counts = Json::array();
    for (const auto& item : report[key].items())
      counts.push_back(item.key() + " " + plain(item.value()));
    if (!counts.empty()) print_line(label, plain(counts));
  }
}

void print_doctor(const Json& report) {
  const auto print_part = [](const char* label, const Json& part, const auto& describe) {
    print_line(label,
               part.contains("problem") ? "PROBLEM: " + plain(part["problem"]) : describe(part));
  };
  print_line("lathe", plain(report["version"]));
  print_part("driver", report["driver"], [](const Json& driver) {
    return "CUDA " + plain(driver["cuda_version"]) + " at " + plain(driver["path"]);
  });
  for (const Json& gpu : report["gpus"]) {
    print_part("gpu", gpu, [](const Json& found) {
      return plain(found["ordinal"]) + ": " + plain(found["name"]) + ", " + plain(found["target"]) +
             ", " + plain(found["sm_count"]) + " SMs";
    });
  }
  print_part("nvrtc", report["nvrtc"], [](const Json& nvrtc) {
    return plain(nvrtc["version"]) + " at " + plain(nvrtc["path"]) + ", for " +
           plain(nvrtc["targets"]);
  });
  print_part("cache", report["cache"], [](const Json& cache) {
    return plain(cache["path"]) + (cache["exists"] == false     ? " (not created yet)"
                                   : cache["writable"] == false ? " (read-only)"
                                                                : "");
  });
  print_line("jit", report["jit"] == true ? "on" : "off");
  std::printf("This machine %s bake a cache, and %s run kernels.\n",
              report["can_bake"] == true ? "can" : "cannot",
              report["can_run"] == true ? "can" : "cannot");
}

}  // namespace lathe::cli
