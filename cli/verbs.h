// The verbs of the `lathe` command. Each calls the C API and prints its report.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "lathe/lathe.h"

namespace lathe::cli {

using Json = nlohmann::ordered_json;

constexpr int kFailed = 1;
constexpr int kWrongCall = 2;

struct Options {
  bool json = false;
  std::optional<std::string> cache_dir;
  std::optional<std::string> max_size;
  std::string action;
  std::vector<std::string> manifests;
  std::optional<std::string> model;
  std::optional<std::string> rules;
  std::optional<std::string> dtype;
  std::optional<std::string> state_dtype;
  std::optional<std::string> record_dtype;
  std::optional<std::string> engine;
  int tensor_parallel = 1;
  int beams = 0;
  bool training = false;
  bool print_manifest = false;
  bool check = false;
  std::optional<std::string> tuning;
  std::string output;
  std::vector<std::int64_t> sizes;
  std::vector<std::string> targets;
  std::int64_t jobs = 0;
  std::string op;
  std::map<std::string, std::string> fields;
  std::optional<std::string> config;
  bool source = false;
  bool configs = false;
  bool plan_only = false;
  bool sweep = false;
  int device = 0;
};

struct Failure : std::runtime_error {
  Failure(lathe_status code, const std::string& message)
      : std::runtime_error(message), status(code) {}
  lathe_status status;
};

Json list_ops();

// These return the exit code, or throw a Failure.
int warmup(const Options& options);
int explain(const Options& options);
int bench(const Options& options);
int tune(const Options& options);
int cache(const Options& options);
int doctor(const Options& options);

void print_json(const Json& report);

}  // namespace lathe::cli
