#include "cli/command_line.h"

#include <strings.h>

#include <algorithm>
#include <iostream>
#include <set>

#include "cli/reports.h"
#include "cli/syntax.h"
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

using Value = Option::Value;

Option flag(const char* name, const char* help, bool& place) {
  return {name, help, Value::true_or_false, [name, &place](const std::string& value) {
            place = ::strcasecmp(value.c_str(), "true") == 0;
            if (!place && ::strcasecmp(value.c_str(), "false") != 0)
              reject_call(std::string("--") + name + " takes no value");
          }};
}

template <class Text>
Option text(const char* name, const char* help, Text& place) {
  return {name, help, Value::required, [&place](const std::string& value) { place = value; }};
}

template <class Number>
Option number(const char* name, const char* help, Number& place, int least, int most) {
  return {name, help, Value::required, [=, &place](const std::string& value) {
            place = static_cast<Number>(number_in(name, value, least, most));
          }};
}

// It may be repeated, and each time list several values between commas.
Option list(const char* name, const char* help,
            const std::function<void(const std::string&)>& add) {
  const auto add_all = [add](const std::string& values) {
    std::ranges::for_each(split_at_commas(values), add);
  };
  return {.name = name, .help = help, .value = Value::required, .set = add_all, .may_repeat = true};
}

Option with_letter(char letter, Option option) {
  option.letter = letter;
  return option;
}

Option for_model(Option option) {
  option.needs = "model";
  return option;
}

std::vector<Option> model_options(Options& options) {
  return {
      text("model", "A Hugging Face config.json, or its folder", options.model),
      for_model(text("rules", "Your own rules for what models need", options.rules)),
      for_model(text("engine", "Just what the plug-in of vllm or sglang calls", options.engine)),
      for_model(number("tp", "The model's degree of tensor parallelism", options.tensor_parallel, 1,
                       1024)),
      for_model(text("dtype", "The model's. Default: as transformers loads it", options.dtype)),
      for_model(text("state-dtype", "Of its delta rule. Default: fp32, and the config's",
                     options.state_dtype)),
      for_model(
          text("record-dtype", "Also replay, with records of this dtype", options.record_dtype)),
      for_model(number("beams", "Also beam search of this width", options.beams, 1, 1024)),
      for_model(flag("training", "Also the norms' gradients", options.training))};
}

// The library knows the ops and their fields, so a new op needs no change here.
std::vector<Option> problem_options(Options& options, const Json& ops) {
  std::vector<Option> all{
      text("config", "Force one of the configs that `explain --configs` lists", options.config)};
  std::set<std::string> added;
  for (const Json& op : ops) {
    for (const Json& field : op["fields"]) {
      const std::string key = field["name"];
      const std::string help =
          plain(field["help"]) + (field["values"].empty() ? "" : ": " + plain(field["values"]));
      for (std::string name : {key, field.value("alias", key)}) {
        std::ranges::replace(name, '_', '-');
        if (!added.insert(name).second) continue;
        all.push_back({name, help,
                       field["default"].is_boolean() ? Value::true_or_false : Value::required,
                       [&options, key](const std::string& value) { options.fields[key] = value; }});
      }
    }
  }
  return all;
}

struct Verb {
  Syntax syntax;
  std::function<void(const std::vector<std::string>&)> take_operands;
  int (*run)(const Options&);
};

std::vector<Verb> verbs_for(Options& options) {
  const auto joined = [&](std::vector<Option> own, const std::vector<Option>& shared = {}) {
    own.push_back(flag("json", "Print the report as JSON", options.json));
    own.push_back(
        text("cache-dir", "The cache's folder, instead of LATHE_CACHE_DIR", options.cache_dir));
    own.insert(own.end(), shared.begin(), shared.end());
    return own;
  };
  const auto manifests = [&](const std::vector<std::string>& words) { options.manifests = words; };
  const auto one = [](const char* name, std::string& place) {
    return [name, &place](const std::vector<std::string>& words) {
      if (words.empty()) reject_call(std::string(name) + " is required");
      if (words.size() > 1) reject_call("unexpected argument " + words[1]);
      place = words[0];
    };
  };
  const auto action = [&options, one](const std::vector<std::string>& words) {
    one("an action", options.action)(words);
    if (!std::set<std::string>{"list", "stats", "verify", "prune", "clear"}.contains(
            options.action))
      reject_call("the action must be one of list, stats, verify, prune and clear, got " +
                  options.action);
  };
  const auto none = [](const std::vector<std::string>& words) {
    if (!words.empty()) reject_call("unexpected argument " + words[0]);
  };

  const Json ops = list_ops()["ops"];
  Json names = Json::array();
  for (const Json& op : ops) names.push_back(op["name"]);
  const std::string op_operand = "OP\nOP is one of " + plain(names);
  const char* manifest_operands = "[MANIFEST...]\nA manifest is a file, or - for standard input";
  const Option tuning =
      text("tuning", "A file from `lathe tune`, instead of LATHE_TUNING", options.tuning);
  const Option device = number("device", "The GPU's ordinal", options.device, 0, INT32_MAX);
  Option output = with_letter('o', text("output", "The file to write", options.output));
  output.is_required = true;

  const std::vector<Option> warming{
      list("target", "Such as sm_90; repeatable. Default: the GPUs present",
           [&](const std::string& name) { options.targets.push_back(name); }),
      flag("check", "Compile nothing, and fail if a kernel is missing", options.check),
      with_letter('j', number("jobs", "Parallel compiles. Default: one for each core", options.jobs,
                              1, 1024)),
      for_model(flag("print-manifest", "Only print the model's manifest", options.print_manifest)),
      tuning};
  const std::vector<Option> explaining{
      {"target", "Such as sm_90. Default: the first GPU", Value::required,
       [&](const std::string& name) { options.targets = {name}; }},
      flag("source", "Print the generated source and its headers", options.source),
      flag("configs", "List every legal config", options.configs),
      flag("plan-only", "Do not compile", options.plan_only),
      tuning};
  const Option sizes =
      list("sizes", "Counts of rows, tokens or sequences. Default: 1,2,4 to 8192",
           [&](const std::string& size) {
             options.sizes.push_back(number_in("sizes", size, INT32_MIN, INT32_MAX));
           });
  return {
      {{"warmup", "Compile a model's or manifest's kernels into the cache; needs no GPU",
        manifest_operands, kWarmupFooter, joined(warming, model_options(options))},
       manifests,
       warmup},
      {{"explain", "Show a problem's plan, registers, spills and shared memory", op_operand,
        kExplainFooter, joined(explaining, problem_options(options, ops))},
       one("op", options.op),
       explain},
      {{"bench", "Check a problem, and time it beside its memory floor", op_operand, kBenchFooter,
        joined({flag("sweep", "Also time every legal config", options.sweep), device},
               problem_options(options, ops))},
       one("op", options.op),
       bench},
      {{"tune", "Time every legal config on this GPU, and write a tuning file", manifest_operands,
        kTuneFooter, joined({output, sizes, device}, model_options(options))},
       manifests,
       tune},
      {{"cache", "Show, check or shrink the disk cache", "list|stats|verify|prune|clear",
        kCacheFooter,
        joined(
            {text("max-size", "Such as 500M, instead of LATHE_CACHE_MAX_SIZE", options.max_size)})},
       action,
       cache},
      {{"doctor", "Report on the driver, NVRTC, GPUs and cache", "",
        "Example:\n  lathe doctor --json", joined({})},
       none,
       doctor}};
}

std::string overview(const std::vector<Verb>& verbs) {
  constexpr std::size_t kVerbWidth = 10;
  std::string lines =
      "GPU kernels for language models, compiled for the exact shape.\nUsage: lathe VERB "
      "[OPTIONS], lathe VERB --help or lathe --version\n\nVerbs:\n";
  for (const Verb& verb : verbs) {
    const std::string name = verb.syntax.verb;
    lines += "  " + name + std::string(kVerbWidth - name.size(), ' ') + verb.syntax.summary + "\n";
  }
  return lines + "\n" + kFooter + "\n";
}

int run(std::span<const char* const> words) {
  const auto has = [&](std::string_view word) { return std::ranges::count(words, word) > 0; };
  Options options;
  const std::vector<Verb> verbs = verbs_for(options);
  if (words.empty()) {
    std::cerr << overview(verbs);
    return kWrongCall;
  }
  const auto verb = std::ranges::find(verbs, std::string_view(words[0]),
                                      [](const Verb& known) { return known.syntax.verb; });
  if (has("--help") || has("-h")) {
    std::cout << (verb == verbs.end() ? overview(verbs) : verb->syntax.help());
    return 0;
  }
  if (words[0] == std::string_view("--version")) {
    std::cout << lathe_version() << "\n";
    return 0;
  }
  try {
    if (verb == verbs.end()) reject_call(std::string("unknown verb ") + words[0]);
    verb->take_operands(verb->syntax.parse(words));
    return verb->run(options);
  } catch (const Failure& failure) {
    std::cerr << "lathe: " << failure.what() << "\n";
    if (has("--json"))
      print_json({{"error", failure.what()}, {"status", lathe_status_name(failure.status)}});
    return failure.status == LATHE_ERROR_INVALID_ARGUMENT ? kWrongCall : kFailed;
  }
}

}  // namespace

int run_command_line(int argc, const char* const* argv) {
  try {
    const int code = run(std::span(argv, argc).subspan(1));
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
