// The field list of a Problem or a Config. A kernel's name and initializer, a config's text and a
// manifest's entry all follow from it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/member.h"

namespace lathe {

struct Field {
  enum class Role {
    key,      // a model's constant, which a manifest names
    size,     // known only at run time, such as the rows
    knob,     // the planner's choice, which a config's text names
    variant,  // which of the ops that share this list it is
    derived,  // follows from the others
    nested,   // a struct with a list of its own
  };
  enum class Kind { integer, flag, choice, dtype };

  // Values that stand for something else, in `fallback` and in manifests.
  static constexpr std::int64_t kRequired = -1;
  static constexpr std::int64_t kSame = -2;

  Member member;
  Role role;
  const char* help = "";
  const char* name = member.name;
  const char* alias = nullptr;
  Kind kind = member.type == Member::Type::dtype ? Kind::dtype : Kind::integer;
  std::int64_t fallback = kRequired;
  Variants variants = {};

  std::int64_t least = 1;  // of an integer
  std::int64_t most = 0;
  std::span<const char* const> words = {};  // of a choice, whose value is the index
  const char* enumeration = nullptr;        // a choice's type in device code, unless that is int
  DTypeSet dtypes = {};
  bool may_be_none = false;
  std::array<const char*, 2> models = {};  // kSame means the first of these keys that is not none

  bool is_count = false;        // warm-up covers every value of it, up to `most`
  std::int64_t most_tuned = 0;  // of a size
  bool affects_speed = true;    // or else one tuned config serves all its values

  const Field* inner = nullptr;  // the list of a nested struct
  std::size_t inner_count = 0;

  // Templates come before their first use, or Clang 14 cannot evaluate them at compile time.
  template <class T>
  constexpr Field with(T Field::*part, T value) const {
    Field field = *this;
    field.*part = value;
    return field;
  }
  template <class Value>
  constexpr Field by_default(Value value) const {
    return with(&Field::fallback, static_cast<std::int64_t>(value));
  }
  constexpr Field between(std::int64_t first, std::int64_t last) const {
    Field field = with(&Field::least, first);
    field.most = field.most_tuned = last;
    return field;
  }
  constexpr Field up_to(std::int64_t last) const { return between(1, last); }
  constexpr Field flag() const { return with(&Field::kind, Kind::flag).by_default(0); }
  constexpr Field choice(std::span<const char* const> listed, const char* type = nullptr) const {
    Field field = with(&Field::kind, Kind::choice).by_default(0);
    field.words = listed;
    field.enumeration = type;
    return field;
  }
  constexpr Field of(DTypeSet listed) const { return with(&Field::dtypes, listed); }
  constexpr Field or_none() const { return with(&Field::may_be_none, true); }
  constexpr Field same_as(const char* first, const char* second = nullptr) const {
    return with(&Field::models, std::array{first, second}).by_default(kSame);
  }
  constexpr Field named(const char* text) const { return with(&Field::name, text); }
  constexpr Field also_named(const char* text) const { return with(&Field::alias, text); }
  template <class... Variant>
  constexpr Field only(Variant... listed) const {
    return with(&Field::variants, Variants(listed...));
  }
  constexpr Field as_count(bool is = true) const { return with(&Field::is_count, is); }
  constexpr Field tuned_up_to(std::int64_t last) const { return with(&Field::most_tuned, last); }
  constexpr Field same_speed() const { return with(&Field::affects_speed, false); }

  constexpr bool suits_its_member() const {
    if (role == Role::nested) return member.type == Member::Type::structure;
    if (member.type == Member::Type::enumeration) return enumeration != nullptr;
    return member.type == Member::Type::dtype ||
           (member.type == Member::Type::integer && member.bytes >= sizeof(int));
  }

  // A value as people write it, such as "4096", "true", "silu", "bf16" or "same".
  std::string word_for(std::int64_t value) const;
};

// The rows of a field list.
namespace fields {

constexpr Field key(Member member, const char* help) { return {member, Field::Role::key, help}; }
constexpr Field size(Member member, const char* help) {
  return Field{member, Field::Role::size, help}.by_default(1);
}
constexpr Field knob(Member member) { return {member, Field::Role::knob}; }
constexpr Field derived(Member member) { return {member, Field::Role::derived}; }
// `ops` has the name of each variant.
constexpr Field variant(Member member, std::span<const char* const> ops,
                        const char* enumeration = nullptr) {
  return Field{member, Field::Role::variant}.choice(ops, enumeration);
}
constexpr Field nested(Member member, std::span<const Field> list) {
  return {.member = member,
          .role = Field::Role::nested,
          .inner = list.data(),
          .inner_count = list.size()};
}

}  // namespace fields

// For the two keys that mean the same in every op, and that general code looks for by name.
constexpr const char* kAlignedHelp = "false also covers views that are not 16-byte aligned";
constexpr const char* kInvariantHelp = "the bits of a result do not depend on its batch";

// With nested lists in their place, and offsets from the start of the outermost struct.
std::vector<Field> flattened(std::span<const Field> list, int variant);

}  // namespace lathe

#define LATHE_FIELDS(Owner, ...) LATHE_TABLE(Owner, 0, __VA_ARGS__)
