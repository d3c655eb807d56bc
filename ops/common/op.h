// An op as the tools see it. One table of fields drives manifests, explain and bench.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/types.h"
#include "ops/common/plan.h"
#include "ops/common/workload.h"

namespace lathe::ops {

struct Field {
  enum class Kind {
    integer,
    flag,
    choice,
    dtype,
    parameter,  // a dtype, or none, or "same" as the op's dtype
  };
  static constexpr std::int64_t kRequired = -1;
  static constexpr std::int64_t kSame = -2;

  const char* name;
  Kind kind;
  std::int64_t fallback;
  const char* help;
  std::int64_t max = 0;                       // of an integer, whose least value is 1
  std::span<const char* const> choices = {};  // the value is the index
  bool run_time = false;                      // never compiled in, so not part of a manifest
};

struct Op;

// A value for each of an op's fields.
struct Spec {
  const Op* op;
  std::vector<std::int64_t> values;

  std::int64_t operator[](std::string_view field) const;
  int number(std::string_view field) const { return static_cast<int>((*this)[field]); }
  DType dtype(std::string_view field) const;
};

struct Op {
  const char* name;
  const char* summary;
  std::vector<Field> fields;

  // `config` is null for the planner's own choice.
  Plan (*plan)(const Spec&, const jit::Target&, const char* config);
  // The legal configs, the planner's choice first.
  std::vector<std::string> (*configs)(const Spec&, const jit::Architecture&);
  // What the planner picks at any run-time size. A kernel may come more than once.
  std::vector<jit::Kernel> (*kernels)(const Spec&, const jit::Architecture&);
  Workload (*workload)(const Spec&);
};

std::span<const Op> registry();

}  // namespace lathe::ops
