// Brings the kernels of manifests into the disk cache, or onto a GPU.
#include <chrono>
#include <set>

#include "base/error.h"
#include "base/parallel.h"
#include "jit/nvrtc.h"
#include "ops/core/planning.h"
#include "tools/documents/manifest.h"
#include "tools/tools.h"

namespace lathe::tools {
namespace {

constexpr std::int64_t kMaxJobs = 1024;

struct Job {
  jit::Kernel kernel;
  const jit::UserTemplate* custom;  // in its place
  const jit::Architecture* architecture;

  jit::Source source() const {
    return custom != nullptr ? custom->source(*architecture) : jit::render(kernel, *architecture);
  }
};

// Each target comes once, in the order of the table of architectures.
std::set<const jit::Architecture*> choose_targets(const lathe_warmup_args& args) {
  std::set<const jit::Architecture*> targets;
  for (const char* name : std::span(args.targets, args.target_count)) {
    targets.insert(&jit::architecture_named(name == nullptr ? "" : name));
  }
  if (!targets.empty()) return targets;
  try {
    for (const jit::Device& device : jit::devices()) {
      if (device.architecture != nullptr) targets.insert(device.architecture);
    }
  } catch (const Error& error) {
    fail(error.status(), "with no GPU, name a target, such as --target sm_90 (", error.what(), ")");
  }
  if (targets.empty()) targets.insert(jit::devices().front().target().architecture);
  return targets;
}

std::vector<Job> list_jobs(const Manifest& manifest, const ops::Tunings& tunings,
                           const std::set<const jit::Architecture*>& targets) {
  std::vector<Job> jobs;
  for (const jit::Architecture* architecture : targets) {
    std::set<std::pair<const jit::KernelTemplate*, Box>> seen;
    for (const ManifestEntry& entry : manifest.entries) {
      const std::vector<jit::Kernel> kernels = at_place(entry.problem.entry(entry.config), [&] {
        return ops::kernels_of(entry.problem, *architecture, tunings, entry.forced());
      });
      for (const jit::Kernel& kernel : kernels) {
        if (seen.emplace(kernel.source, kernel.config).second)
          jobs.push_back({kernel, nullptr, architecture});
      }
    }
    for (const jit::UserTemplate& custom : manifest.templates)
      jobs.push_back({{}, &custom, architecture});
  }
  return jobs;
}

Json bake(jit::Binaries& binaries, const Job& job, int driver_major, bool only_checks) {
  const jit::Source source = job.source();
  Json entry{{"op", source.op},
             {"name", source.name},
             {"key", source.key().hex()},
             {"target", job.architecture->name},
             {"status", "failed"}};
  if (only_checks) {
    entry["status"] = binaries.has(source, driver_major) ? "cached" : "missing";
    return entry;
  }
  try {
    const jit::Binary binary = binaries.bake(source, driver_major);
    if (binary.store_error.empty()) {
      entry["status"] = binary.compiled ? "compiled" : "cached";
    } else {
      entry["error"] = binary.store_error;
    }
    entry["registers"] = binary.entry.resources.registers;
    entry["spill_bytes"] = binary.entry.resources.spill_bytes;
    entry["stack_bytes"] = binary.entry.resources.stack_bytes;
  } catch (const Error& error) {
    entry["error"] = error.what();
  }
  return entry;
}

std::size_t thread_count(std::int64_t jobs) {
  if (jobs < 0 || jobs > kMaxJobs) reject("jobs must be from 0 to ", kMaxJobs, ", got ", jobs);
  return jobs == 0 ? usable_cores() : jobs;
}

// The entries that run(job) gives, of those jobs that ran before the callback stopped the rest.
template <class Args, class Run>
std::vector<Json> run_jobs(const std::vector<Job>& jobs, const Args& args, const Run& run) {
  std::vector<Json> entries(jobs.size());
  std::mutex reporting;
  std::int64_t done = 0;
  std::atomic<bool> stopped = false;
  run_in_parallel(jobs.size(), thread_count(args.jobs), [&](std::size_t i) {
    if (stopped) return;
    entries[i] = run(jobs[i]);
    const std::scoped_lock lock(reporting);
    if (args.progress == nullptr || stopped) return;
    stopped = args.progress(args.progress_user, ++done, static_cast<std::int64_t>(jobs.size()),
                            entries[i]["name"].get_ref<const std::string&>().c_str()) != 0;
  });
  std::erase_if(entries, [](const Json& entry) { return entry.is_null(); });
  return entries;
}

}  // namespace

Json prepare(ops::Context& context, const lathe_prepare_args& args) {
  const Manifest manifest = read_manifests(args.manifests, args.manifest_count);
  const jit::Device& device =
      jit::device_at(static_cast<int>(std::clamp<std::int64_t>(args.device, -1, INT32_MAX)));
  const jit::Architecture& architecture = *device.target().architecture;
  const std::vector<Job> jobs = list_jobs(manifest, context.tunings, {&architecture});
  const std::vector<Json> entries = run_jobs(jobs, args, [&](const Job& job) {
    const jit::DeviceScope scope(device);
    const jit::Source source = job.source();
    if (job.custom != nullptr) {
      context.runtime.load(source, device, 0, 0);
    } else {
      context.runtime.load(job.kernel, scope);
    }
    return Json{{"op", source.op}, {"name", source.name}};
  });
  return {{"kernels", jobs.size()},
          {"skipped", jobs.size() - entries.size()},
          {"target", architecture.name},
          {"entries", entries}};
}

Json warm_up(ops::Context& context, const lathe_warmup_args& args) {
  jit::Binaries& binaries = context.runtime.binaries();
  const auto start = std::chrono::steady_clock::now();
  if (args.targets == nullptr && args.target_count > 0) reject("targets is null");
  const Manifest manifest = read_manifests(args.manifests, args.manifest_count);
  const std::optional<cache::Store>& store = binaries.settings().store;
  if (!store && args.check == 0)
    reject("there is no cache folder to warm: set LATHE_CACHE_DIR or HOME");
  const std::set<const jit::Architecture*> targets = choose_targets(args);
  const int driver_major = args.target_count == 0 ? jit::driver().major() : jit::kAnyDriver;
  const std::vector<Job> jobs = list_jobs(manifest, context.tunings, targets);

  const std::vector<Json> entries = run_jobs(jobs, args, [&](const Job& job) {
    return bake(binaries, job, driver_major, args.check != 0);
  });

  const auto count = [&](const char* status) {
    return std::count_if(entries.begin(), entries.end(),
                         [&](const Json& entry) { return entry["status"] == status; });
  };
  Json names = Json::array();
  for (const jit::Architecture* architecture : targets) names.push_back(architecture->name);
  return {
      {"kernels", jobs.size()},
      {"compiled", count("compiled")},
      {"cached", count("cached")},
      {"failed", count("failed")},
      {"missing", count("missing")},
      {"skipped", jobs.size() - entries.size()},
      {"targets", names},
      {"cache_dir", store ? store->directory().string() : ""},
      {"seconds", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()},
      {"entries", entries}};
}

}  // namespace lathe::tools
