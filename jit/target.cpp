#include "jit/target.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/text.h"

namespace lathe::jit {
namespace {

constexpr int kKiB = 1024;
constexpr int kOldestMajor = 8;

// A Jetson may have too few SMs together for a cluster of 8. Thor is 10.1 up to CUDA 12, and 11.0
// since.
constexpr std::array<Architecture, 9> kArchitectures{{
    {"sm_80", 8, 0, 1, 163 * kKiB, 2048, 108},
    {"sm_86", 8, 6, 1, 99 * kKiB, 1536, 84},
    {"sm_87", 8, 7, 1, 163 * kKiB, 1536, 16, Cubins::exact},
    {"sm_89", 8, 9, 1, 99 * kKiB, 1536, 128},
    {"sm_90", 9, 0, 16, 227 * kKiB, 2048, 132, Cubins::exact},
    {"sm_100", 10, 0, 16, 227 * kKiB, 2048, 148},
    {"sm_101", 10, 1, 1, 227 * kKiB, 1536, 20, Cubins::exact},
    {"sm_110", 11, 0, 1, 227 * kKiB, 1536, 20, Cubins::exact},
    {"sm_120", 12, 0, 8, 99 * kKiB, 1536, 170},
}};

// Architectures are told apart by their addresses, so each is made once and kept.
const Architecture& unknown_architecture(int major, int minor) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::string, Architecture>;
  const std::scoped_lock lock(mutex);
  const auto [place, is_new] = all.try_emplace(concat("sm_", major, minor));
  // No card since Ampere has had less than this.
  if (is_new)
    place->second = {place->first.c_str(), major, minor, 1, 99 * kKiB, 1536, 128, Cubins::or_ptx};
  return place->second;
}

struct StandIn {
  const Architecture* planned = nullptr;
  const Architecture* card = nullptr;
};

StandIn read_stand_in() {
  constexpr std::string_view kBetween = " on ";
  const std::string text = environment("LATHE_PLAN_AS");
  if (text.empty()) return {};
  const std::size_t at = text.find(kBetween);
  if (at == std::string::npos) reject("LATHE_PLAN_AS is '", text, "', not like 'sm_80 on sm_90'");
  const Architecture& planned = architecture_named(text.substr(0, at));
  const Architecture& card = architecture_named(text.substr(at + kBetween.size()));
  // Apart from wgmma, lathe uses no instruction that is newer than sm_90.
  const bool has_instructions =
      !planned.has_warp_groups() && card.number() >= std::min(planned.number(), 90);
  if (!has_instructions || planned.max_cluster > card.max_cluster ||
      planned.max_shared_bytes > card.max_shared_bytes)
    reject("LATHE_PLAN_AS: ", card.name, " cannot stand in for ", planned.name);
  return {&planned, &card};
}

const StandIn& stand_in() {
  static const StandIn once = read_stand_in();
  return once;
}

}  // namespace

std::span<const Architecture> architectures() { return kArchitectures; }

const Architecture& architecture_named(std::string_view name) {
  constexpr int kLargestNumber = 199;
  std::string text = folded(name);
  if (text.ends_with('a') || text.ends_with('f')) text.pop_back();
  int number = 0;
  if (text.starts_with("sm_")) std::from_chars(text.data() + 3, text.data() + text.size(), number);
  if (text == concat("sm_", number) && number >= 10 * kOldestMajor && number <= kLargestNumber)
    return *architecture_for(number / 10, number % 10);
  reject("unknown target '", name,
         "'; the targets are sm_80 and later compute capabilities, such as sm_90 or sm_121");
}

const Architecture* architecture_for(int major, int minor) {
  if (major < kOldestMajor) return nullptr;
  const Architecture* best = nullptr;
  for (const Architecture& known : kArchitectures) {
    const bool serves = known.cubins == Cubins::exact ? known.minor == minor : known.minor <= minor;
    if (known.major == major && serves) best = &known;
  }
  return best != nullptr ? best : &unknown_architecture(major, minor);
}

const Architecture* planned_on(const Architecture* card) {
  return card == stand_in().card ? stand_in().planned : card;
}

const Architecture* compiled_for(const Architecture* planned) {
  return planned == stand_in().planned ? stand_in().card : planned;
}

}  // namespace lathe::jit
