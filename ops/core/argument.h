// An op's table of arguments: a row for each member of its C struct. The general checks, the call
// memo, Python's keywords and PyTorch's schemas all follow from it.
#pragma once

#include <span>

#include "base/dtype.h"
#include "base/member.h"
#include "lathe/core.h"

namespace lathe::ops {

struct Argument {
  enum class Role {
    input,
    output,
    updated,  // read and written
    flag,
    choice,
    integer,
    real,
    config,
    workspace,
    workspace_bytes,
    reserved,
  };

  Member member;
  Role role;
  DTypeSet dtypes = {};
  std::span<const char* const> words = {};  // of a choice, whose value is the index
  Variants variants = {};                   // in other variants, a tensor must be absent
  bool is_required = false;
  bool zero_means_default = false;
  // An input and an output with the same number here, other than 0, may be the very same view.
  int in_place_group = 0;

  template <class T>
  constexpr Argument with(T Argument::*part, T value) const {
    Argument argument = *this;
    argument.*part = value;
    return argument;
  }
  constexpr Argument required() const { return with(&Argument::is_required, true); }
  constexpr Argument zero_for_default() const { return with(&Argument::zero_means_default, true); }
  constexpr Argument in_place(int group) const { return with(&Argument::in_place_group, group); }
  constexpr Argument only(Variants listed) const { return with(&Argument::variants, listed); }

  constexpr bool is_tensor() const { return role == Role::input || is_written(); }
  constexpr bool is_written() const { return role == Role::output || role == Role::updated; }
  const lathe_tensor& tensor_in(const void* args) const { return member.in<lathe_tensor>(args); }

  constexpr bool suits_its_member() const {
    if (is_tensor()) return member.bytes == sizeof(lathe_tensor);
    if (role == Role::real) return member.type == Member::Type::real;
    const bool is_pointer = role == Role::config || role == Role::workspace;
    return member.type == (is_pointer ? Member::Type::pointer : Member::Type::integer);
  }
};

// The rows of a table.
namespace arguments {

using Role = Argument::Role;

constexpr Argument input(Member member, DTypeSet dtypes) { return {member, Role::input, dtypes}; }
constexpr Argument output(Member member, DTypeSet dtypes) { return {member, Role::output, dtypes}; }
constexpr Argument updated(Member member, DTypeSet dtypes) {
  return {member, Role::updated, dtypes};
}
constexpr Argument flag(Member member) { return {member, Role::flag}; }
constexpr Argument choice(Member member, std::span<const char* const> words) {
  return {member, Role::choice, {}, words};
}
constexpr Argument number(Member member) {
  return {member, member.type == Member::Type::real ? Role::real : Role::integer};
}
constexpr Argument config(Member member) { return {member, Role::config}; }
constexpr Argument workspace(Member member) { return {member, Role::workspace}; }
constexpr Argument workspace_bytes(Member member) { return {member, Role::workspace_bytes}; }
constexpr Argument reserved(Member member) { return {member, Role::reserved}; }

}  // namespace arguments
}  // namespace lathe::ops

// A table of all of an argument struct's members after struct_size.
#define LATHE_ARGUMENTS(Args, ...) LATHE_TABLE(Args, sizeof(size_t), __VA_ARGS__)
