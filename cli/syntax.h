// A verb's options: what getopt_long reads, and what --help shows.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace lathe::cli {

struct Option {
  enum class Value { required, true_or_false };  // the latter may be left out, for true

  std::string name;  // without its dashes
  std::string help;
  Value value;
  std::function<void(const std::string&)> set;
  char letter = 0;
  std::string needs = {};  // the name of another option
  bool is_required = false;
  bool may_repeat = false;
};

struct Syntax {
  const char* verb;
  const char* summary;
  std::string operands;  // as the help shows them
  const char* footer;
  std::vector<Option> options;

  // Sets the options, and returns the other words. `words` begins with the verb.
  std::vector<std::string> parse(std::span<const char* const> words) const;
  std::string help() const;
};

[[noreturn]] void reject_call(const std::string& reason);

// The value of the option `name`.
std::int64_t number_in(const std::string& name, const std::string& text, std::int64_t least,
                       std::int64_t most);

std::vector<std::string> split_at_commas(const std::string& text);

}  // namespace lathe::cli
