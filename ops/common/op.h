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
  std::int64_t most_tuned = max;              // of a run-time integer
  const char* alias = nullptr;                // its name in the C API, where that is another
};

struct Op;

// A value for each of an op's fields.
struct Spec {
  const Op* op;
  std::vector<std::int64_t> values;
  std::string config = {};  // empty for the planner's choice

  std::int64_t operator[](std::string_view field) const;
  int number(std::string_view field) const { return static_cast<int>((*this)[field]); }
  DType dtype(std::string_view field) const;

  // As an entry of a manifest, on one line.
  std::string entry() const;
  // The run-time integers, each rounded up to a power of two.
  std::vector<std::int64_t> rounded_sizes() const;
};

struct Op {
  const char* name;
  const char* summary;
  std::vector<Field> fields;

  // `config` is null for the planner's own choice.
  Plan (*plan)(const Spec&, const jit::Target&, const char* config);
  // The legal configs, the planner's choice first.
  std::vector<std::string> (*configs)(const Spec&, const jit::Architecture&);
  // What the spec needs at any run-time size. A kernel may come more than once.
  std::vector<jit::Kernel> (*kernels)(const Spec&, const jit::Architecture&);
  Workload (*workload)(const Spec&);
  // The same problem as a call would describe it, such as with dtypes in place of "same".
  Spec (*canonical)(const Spec&);
};

std::span<const Op> registry();

struct Setting {
  template <class Value>
  Setting(std::string_view name, Value given)
      : field(name), value(static_cast<std::int64_t>(given)) {}

  std::string_view field;
  std::int64_t value;
};

// Fields that are left out have their defaults, and settings that the op has no field for are
// dropped.
Spec make_spec(std::string_view op, std::initializer_list<Setting> settings,
               std::initializer_list<Setting> more = {});

}  // namespace lathe::ops
