#include "cli/syntax.h"

#include <getopt.h>
#include <strings.h>

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <set>
#include <sstream>

#include "cli/verbs.h"

namespace lathe::cli {
namespace {

// What getopt_long returns for a word that is no option, and for the first long option.
constexpr int kOperand = 1;
constexpr int kFirstCode = 256;

bool is_true_or_false(const char* word) {
  return word != nullptr && (::strcasecmp(word, "true") == 0 || ::strcasecmp(word, "false") == 0);
}

}  // namespace

std::vector<std::string> Syntax::parse(std::span<const char* const> words) const {
  // These two signs ask for the operands in their place, and for no message.
  std::string letters = "-:";
  std::vector<option> table;
  for (const Option& known : options) {
    const int argument =
        known.value == Option::Value::required ? required_argument : optional_argument;
    table.push_back(
        {known.name.c_str(), argument, nullptr, kFirstCode + static_cast<int>(table.size())});
    if (known.letter != 0) letters += {known.letter, ':'};
  }
  table.push_back({});
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(),
                         [](const char* word) { return const_cast<char*>(word); });

  std::vector<std::string> found;
  std::set<std::string> given;
  optind = 0;
  for (int code = 0; (code = ::getopt_long(static_cast<int>(words.size()), argv.data(),
                                           letters.c_str(), table.data(), nullptr)) != -1;) {
    if (code == ':') reject_call(std::string(argv[optind - 1]) + " needs a value");
    if (code == '?') reject_call("unknown option " + std::string(argv[optind - 1]));
    if (code == kOperand) {
      found.emplace_back(optarg);
      continue;
    }
    const Option& chosen = code >= kFirstCode ? options[code - kFirstCode]
                                              : *std::ranges::find(options, code, &Option::letter);
    const bool value_follows =
        chosen.value == Option::Value::true_or_false && is_true_or_false(argv[optind]);
    if (!given.insert(chosen.name).second && !chosen.may_repeat)
      reject_call("--" + chosen.name + " is given twice");
    chosen.set(optarg != nullptr ? optarg : value_follows ? argv[optind++] : "true");
  }
  found.insert(found.end(), words.begin() + optind, words.end());
  for (const Option& known : options) {
    if (known.is_required && !given.contains(known.name))
      reject_call("--" + known.name + " is required");
    if (!known.needs.empty() && given.contains(known.name) && !given.contains(known.needs))
      reject_call("--" + known.name + " requires --" + known.needs);
  }
  return found;
}

std::string Syntax::help() const {
  constexpr int kNameWidth = 26;
  std::ostringstream text;
  text << summary << "\nUsage: lathe " << verb << " [OPTIONS] " << operands << "\n\nOptions:\n";
  for (const Option& known : options) {
    const std::string name = (known.letter == 0 ? "" : std::string{'-', known.letter, ','}) + "--" +
                             known.name + (known.value == Option::Value::required ? " VALUE" : "");
    text << "  " << std::left << std::setw(kNameWidth) << name << " " << known.help << "\n";
  }
  text << "\n" << footer << "\n";
  return text.str();
}

void reject_call(const std::string& reason) {
  throw Failure(LATHE_ERROR_INVALID_ARGUMENT, reason + "; see --help");
}

std::int64_t number_in(const std::string& name, const std::string& text, std::int64_t least,
                       std::int64_t most) {
  std::int64_t number = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || stop != text.data() + text.size() || number < least ||
      number > most) {
    reject_call("--" + name + " must be a whole number from " + std::to_string(least) + " to " +
                std::to_string(most) + ", got '" + text + "'");
  }
  return number;
}

std::vector<std::string> split_at_commas(const std::string& text) {
  std::vector<std::string> parts;
  for (std::istringstream list(text); list.good();) std::getline(list, parts.emplace_back(), ',');
  return parts;
}

}  // namespace lathe::cli
