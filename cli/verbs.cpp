#include "cli/verbs.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>

#include "cli/reports.h"

namespace lathe::cli {
namespace {

void check(lathe_status status) {
  if (status != LATHE_OK) throw Failure(status, lathe_last_error());
}

const char* text_or_null(const std::optional<std::string>& text) {
  return text ? text->c_str() : nullptr;
}

template <class Tool>
Json call(const Tool& tool) {
  char* text = nullptr;
  check(tool(&text));
  const std::unique_ptr<char, decltype(&lathe_free)> owned(text, lathe_free);
  return Json::parse(text);
}

// Calls the tool on a new context, and prints its report.
template <class Tool, class Print>
Json run(const Options& options, const Tool& tool, const Print& print) {
  lathe_context_options settings{};
  settings.struct_size = sizeof(settings);
  settings.cache_dir = text_or_null(options.cache_dir);
  settings.cache_max_size = text_or_null(options.max_size);
  settings.tuning = text_or_null(options.tuning);
  lathe_context* context = nullptr;
  check(lathe_context_create(&settings, &context));
  const std::unique_ptr<lathe_context, decltype(&lathe_context_destroy)> owned(
      context, lathe_context_destroy);
  Json report = call([&](char** text) { return tool(context, text); });
  if (options.json) {
    print_json(report);
  } else {
    print(report);
  }
  return report;
}

std::string problem_of(const Options& options) {
  Json problem{{"op", options.op}};
  for (const auto& [name, value] : options.fields) problem[name] = value;
  return problem.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// The files, and the model's.
class Manifests {
 public:
  explicit Manifests(const Options& options) {
    for (const std::string& path : options.manifests) all.push_back({file_of(path), nullptr});
    if (!options.model) {
      if (all.empty())
        throw Failure(LATHE_ERROR_INVALID_ARGUMENT,
                      "a manifest is required, or --model; see --help");
      return;
    }
    const lathe_model_args args{sizeof(args),
                                {file_of(*options.model), nullptr},
                                text_or_null(options.dtype),
                                text_or_null(options.state_dtype),
                                options.tensor_parallel,
                                options.beams,
                                options.training,
                                {text_or_null(options.rules), nullptr},
                                text_or_null(options.engine),
                                text_or_null(options.record_dtype)};
    derived = call([&](char** text) { return lathe_model_manifest(&args, text); });
    if (derived.contains("comment"))
      std::fprintf(stderr, "%s\n", derived["comment"].get<std::string>().c_str());
    text_ = derived.dump();
    all.push_back({options.model->c_str(), text_.c_str()});
  }
  Manifests(const Manifests&) = delete;
  Manifests& operator=(const Manifests&) = delete;

  std::vector<lathe_manifest> all;
  Json derived;

 private:
  static const char* file_of(const std::string& path) {
    return path == "-" ? "/dev/stdin" : path.c_str();
  }

  std::string text_;
};

// A terminal gets one line that is redrawn; a log gets a line for each tenth.
int32_t show_progress(void* /*user*/, int64_t done, int64_t total, const char* kernel) {
  constexpr int kWidth = 20;
  std::string bar(done * kWidth / total, '#');
  bar.resize(kWidth, '-');
  const std::string line = "[" + bar + "] " + std::to_string(done) + "/" + std::to_string(total);
  if (::isatty(STDERR_FILENO) != 0) {
    std::fprintf(stderr, "\r\033[K%s %.44s%s", line.c_str(), done < total ? kernel : "",
                 done < total ? "" : "\n");
  } else if (done * 10 / total != (done - 1) * 10 / total) {
    std::fprintf(stderr, "%s\n", line.c_str());
  }
  return 0;
}

}  // namespace

void print_json(const Json& report) {
  std::puts(report.dump(2, ' ', false, Json::error_handler_t::replace).c_str());
}

Json list_ops() { return call(lathe_list_ops); }

int warmup(const Options& options) {
  const Manifests given(options);
  if (options.print_manifest) {
    std::fputs(line_by_line(given.derived, "ops").c_str(), stdout);
    return 0;
  }
  const std::vector<lathe_manifest>& manifests = given.all;
  std::vector<const char*> targets;
  targets.reserve(options.targets.size());
  for (const std::string& target : options.targets) targets.push_back(target.c_str());
  const lathe_warmup_args args{sizeof(args),
                               manifests.data(),
                               manifests.size(),
                               targets.data(),
                               targets.size(),
                               options.jobs,
                               options.json || options.check ? nullptr : show_progress,
                               nullptr,
                               options.check};
  const Json report = run(
      options,
      [&](lathe_context* context, char** text) { return lathe_warmup(context, &args, text); },
      options.check ? print_check : print_warmup);
  return report["failed"] == 0 && report["missing"] == 0 ? 0 : kFailed;
}

int explain(const Options& options) {
  const std::string problem = problem_of(options);
  const lathe_explain_args args{sizeof(args),
                                problem.c_str(),
                                options.targets.empty() ? nullptr : options.targets[0].c_str(),
                                text_or_null(options.config),
                                options.source,
                                options.plan_only};
  run(
      options,
      [&](lathe_context* context, char** text) { return lathe_explain(context, &args, text); },
      [&](const Json& report) { print_explain(report, options.configs); });
  return 0;
}

int bench(const Options& options) {
  const std::string problem = problem_of(options);
  const lathe_bench_args args{sizeof(args), problem.c_str(), text_or_null(options.config),
                              options.sweep, options.device};
  const Json report = run(
      options,
      [&](lathe_context* context, char** text) { return lathe_bench(context, &args, text); },
      print_bench);
  const Json sweep = report.value("sweep", Json::array());
  const auto is_correct = [](const Json& result) { return result["correct"].get<bool>(); };
  return is_correct(report) && std::all_of(sweep.begin(), sweep.end(), is_correct) ? 0 : kFailed;
}

int tune(const Options& options) {
  const Manifests manifests(options);
  const lathe_tune_args args{sizeof(args),
                             manifests.all.data(),
                             manifests.all.size(),
                             options.sizes.data(),
                             options.sizes.size(),
                             options.device,
                             options.json ? nullptr : show_progress,
                             nullptr,
                             options.output.c_str()};
  // The variable may name the very file that this is about to write.
  Options untuned = options;
  untuned.tuning = "";
  run(
      untuned,
      [&](lathe_context* context, char** text) { return lathe_tune(context, &args, text); },
      print_tune);
  return 0;
}

int cache(const Options& options) {
  const std::string& action = options.action;
  const lathe_cache_args args{sizeof(args), action == "list"    ? LATHE_CACHE_LIST
                                            : action == "prune" ? LATHE_CACHE_PRUNE
                                            : action == "clear" ? LATHE_CACHE_CLEAR
                                                                : LATHE_CACHE_STATS};
  const Json report = run(
      options,
      [&](lathe_context* context, char** text) { return lathe_cache(context, &args, text); },
      print_cache);
  return action == "verify" && (report["damaged"] != 0 || report["exists"] == false) ? kFailed : 0;
}

int doctor(const Options& options) {
  const Json report = run(options, lathe_doctor, print_doctor);
  // A build host with no GPU, and a serving host with no compiler, are both in order.
  const bool has_driver = report["driver"]["found"];
  return report[has_driver ? "can_run" : "can_bake"].get<bool>() ? 0 : kFailed;
}

}  // namespace lathe::cli
