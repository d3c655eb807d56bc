#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <set>

#include "cli/reports.h"
#include "cli/verbs.h"

namespace lathe::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  lathe doctor
  lathe warmup --model Qwen3-Next/config.json --target sm_90
  lathe warmup config/example.json --target sm_90
  lathe explain rms_norm --hidden 4096 --dtype bf16 --rows 512 --target sm_90
  lathe bench rms_norm --hidden 4096 --dtype bf16 --rows 512

Exit codes: 0 done, 1 failed, 2 wrong call.
Environment: LATHE_CACHE_DIR, LATHE_CACHE_LAYERS, LATHE_CACHE_MAX_SIZE, LATHE_JIT=off,
  LATHE_LOG=info, LATHE_RECORD, LATHE_TUNING, LATHE_CUDA_LIBRARY, LATHE_NVRTC_LIBRARY.)";

constexpr const char* kWarmupFooter = R"(A manifest lists ops and their shapes. Lists multiply out:
  {"version": 1, "ops": [{"op": "rms_norm", "hidden": [4096, 7168], "dtype": "bf16"}]}
Its keys are the problem's options in `lathe explain --help`, with _ for -.

Examples:
  lathe warmup --model Qwen3-Next --tp 2 --beams 4 --target sm_90
  lathe warmup --model Qwen3-Next --print-manifest > manifest.json
  lathe warmup manifest.json --target sm_90 --target sm_80 --cache-dir baked --jobs 8
  lathe warmup manifest.json --target sm_90 --cache-dir baked --check)";

constexpr const char* kTuneFooter =
    R"(Name the file in LATHE_TUNING, both for warm-up and for serving.

Examples:
  lathe tune --model Qwen3-Next --output tuning.json
  lathe tune manifest.json --sizes 1,64,4096 --output tuning.json)";

constexpr const char* kExplainFooter = R"(Examples:
  lathe explain rms_norm --hidden 4096 --dtype bf16 --rows 512 --target sm_90
  lathe explain layer_norm_backward --hidden 768 --dtype fp16 --weight fp32 --configs --source)";

constexpr const char* kBenchFooter = R"(Examples:
  lathe bench rms_norm --hidden 7168 --dtype bf16 --rows 16384
  lathe bench rms_norm --hidden 4096 --dtype bf16 --rows 32 --residual --sweep)";

constexpr const char* kCacheFooter =
    R"(verify exits with 1 if an entry is damaged or the folder is missing. prune removes damaged
entries, and the least recently used past the size limit. No file that is not lathe's is touched.

Examples:
  lathe cache stats
  lathe cache verify --cache-dir baked
  lathe cache prune --max-size 200M)";

template <class Setter>
CLI::Option* add_text(CLI::App& verb, const std::string& name, const std::string& help,
                      const Setter& set) {
  return verb.add_option_function<std::string>(name, set, help);
}

CLI::App& add_verb(CLI::App& app, Options& options, const char* name, const char* help,
                   const char* footer) {
  CLI::App& verb = *app.add_subcommand(name, help)->footer(footer);
  verb.add_flag("--json", options.json, "Print the report as JSON");
  add_text(verb, "--cache-dir", "The cache's folder, instead of LATHE_CACHE_DIR",
           [&options](const std::string& value) { options.cache_dir = value; });
  return verb;
}

// Returns the option that names the model.
CLI::Option* add_manifests(CLI::App& verb, Options& options) {
  verb.add_option("manifest", options.manifests, "Manifest files, or - for standard input");
  const auto text = [&](const char* name, const char* help, std::optional<std::string>& place) {
    return add_text(verb, name, help, [&place](const std::string& value) { place = value; });
  };
  CLI::Option* model =
      text("--model", "A Hugging Face config.json, or its folder", options.model)->group("Model");
  for (CLI::Option* option :
       {verb.add_option("--tp", options.tensor_parallel, "The degree of tensor parallelism")
            ->check(CLI::Range(1, 1024)),
        text("--dtype", "Default: the config's, else fp32", options.dtype),
        text("--state-dtype", "Of the delta rule. Default: the config's, else fp32",
             options.state_dtype),
        verb.add_option("--beams", options.beams, "Also beam search of this width")
            ->check(CLI::Range(1, 256)),
        verb.add_flag("--training", options.training, "Also the norms' gradients")}) {
    option->needs(model)->group("Model");
  }
  return model;
}

void add_tuning(CLI::App& verb, Options& options) {
  add_text(verb, "--tuning", "A file from `lathe tune`, instead of LATHE_TUNING",
           [&options](const std::string& value) { options.tuning = value; });
}

// The library knows the ops and their fields, so a new op needs no change here.
void add_problem(CLI::App& verb, Options& options, const Json& ops) {
  Json names = Json::array();
  for (const Json& op : ops) names.push_back(op["name"]);
  verb.add_option("op", options.op, "One of " + plain(names))->required();
  add_text(verb, "--config", "Force one of the configs that `explain --configs` lists",
           [&options](const std::string& value) { options.config = value; });

  std::set<std::string> added;
  for (const Json& op : ops) {
    for (const Json& field : op["fields"]) {
      const std::string name = field["name"];
      if (!added.insert(name).second) continue;
      std::string flag = "--" + name;
      if (field.contains("alias")) flag += ",--" + field["alias"].get<std::string>();
      std::replace(flag.begin(), flag.end(), '_', '-');
      const bool is_flag = field["default"].is_boolean();
      const std::string help =
          plain(field["help"]) + (field["values"].empty() ? "" : ": " + plain(field["values"]));
      const auto set = [&options, name, is_flag](const std::string& value) {
        options.fields[name] = is_flag && (value.empty() || value == "{}") ? "true" : value;
      };
      add_text(verb, flag, help, set)
          ->expected(is_flag ? 0 : 1, 1)
          ->type_name("")
          ->group("Problem");
    }
  }
}

int report_failure(const Failure& failure, bool as_json) {
  std::cerr << "lathe: " << failure.what() << "\n";
  if (as_json)
    print_json({{"error", failure.what()}, {"status", lathe_status_name(failure.status)}});
  return failure.status == LATHE_ERROR_INVALID_ARGUMENT ? kWrongCall : kFailed;
}

int run(int argc, const char* const* argv) {
  Options options;
  const Json ops = list_ops()["ops"];
  CLI::App app("GPU kernels for language models, compiled for the exact shape.", "lathe");
  app.footer(kFooter)->require_subcommand(0, 1);
  app.set_version_flag("--version", lathe_version());

  CLI::App& warm = add_verb(app, options, "warmup",
                            "Compile a model's or manifest's kernels into the cache; needs no GPU",
                            kWarmupFooter);
  CLI::Option* model = add_manifests(warm, options);
  warm.add_flag("--print-manifest", options.print_manifest, "Only print the model's manifest")
      ->needs(model)
      ->group("Model");
  warm.add_flag("--check", options.check, "Compile nothing, and fail if a kernel is missing");
  add_tuning(warm, options);
  warm.add_option("--target", options.targets,
                  "Such as sm_90; repeatable. Default: the GPUs present")
      ->allow_extra_args(false)
      ->delimiter(',');
  warm.add_option("-j,--jobs", options.jobs, "Parallel compiles. Default: one for each core")
      ->check(CLI::Range(1, 1024));

  CLI::App& show =
      add_verb(app, options, "explain",
               "Show a problem's plan, registers, spills and shared memory", kExplainFooter);
  add_problem(show, options, ops);
  add_tuning(show, options);
  add_text(show, "--target", "Such as sm_90. Default: the first GPU",
           [&options](const std::string& value) { options.targets = {value}; });
  show.add_flag("--source", options.source, "Print the generated source and its headers");
  show.add_flag("--configs", options.configs, "List every legal config");
  show.add_flag("--plan-only", options.plan_only, "Do not compile");

  CLI::App& time = add_verb(app, options, "bench",
                            "Check a problem, and time it beside its memory floor", kBenchFooter);
  add_problem(time, options, ops);
  time.add_flag("--sweep", options.sweep, "Also time every legal config");
  time.add_option("--device", options.device, "The GPU's ordinal");

  CLI::App& sweep =
      add_verb(app, options, "tune", "Time every legal config on this GPU, and write a tuning file",
               kTuneFooter);
  add_manifests(sweep, options);
  sweep.add_option("-o,--output", options.output, "The file to write")->required();
  sweep
      .add_option("--sizes", options.sizes,
                  "Counts of rows, tokens or sequences. Default: 1,2,4 to 8192")
      ->allow_extra_args(false)
      ->delimiter(',');
  sweep.add_option("--device", options.device, "The GPU's ordinal");

  CLI::App& manage =
      add_verb(app, options, "cache", "Show, check or shrink the disk cache", kCacheFooter);
  manage.add_option("action", options.action)
      ->required()
      ->check(CLI::IsMember({"list", "stats", "verify", "prune", "clear"}));
  add_text(manage, "--max-size", "Such as 500M, instead of LATHE_CACHE_MAX_SIZE",
           [&options](const std::string& value) { options.max_size = value; });

  CLI::App& check = add_verb(app, options, "doctor", "Report on the driver, NVRTC, GPUs and cache",
                             "Example:\n  lathe doctor --json");

  try {
    app.parse(argc, argv);
    if (warm) return warmup(options);
    if (show) return explain(options);
    if (time) return bench(options);
    if (sweep) return tune(options);
    if (manage) return cache(options);
    if (check) return doctor(options);
    std::cerr << app.help();
    return kWrongCall;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const bool as_json = std::count(argv, argv + argc, std::string_view("--json")) > 0;
    return report_failure(
        {LATHE_ERROR_INVALID_ARGUMENT, std::string(error.what()) + "; see --help"}, as_json);
  } catch (const Failure& failure) {
    return report_failure(failure, options.json);
  }
}

}  // namespace

int run_command_line(int argc, const char* const* argv) {
  try {
    const int code = run(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      throw std::runtime_error("could not write the report");
    }
    return code;
  } catch (const std::exception& error) {
    std::cerr << "lathe: " << error.what() << "\n";
    return kFailed;
  }
}

}  // namespace lathe::cli
