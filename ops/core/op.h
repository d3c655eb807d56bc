// An op as all general code sees it. description.h makes one from a family's typed functions.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/box.h"
#include "base/field.h"
#include "jit/loader.h"
#include "ops/core/argument.h"
#include "ops/core/plan.h"

namespace lathe::ops {

class Call;
class Output;
class Tensors;

struct Tables {
  std::span<const Argument> arguments;
  std::span<const Field> problem;
  std::span<const Field> config;
  // Ops with no keys that warm-up bakes along with this one.
  std::span<const char* const> companions = {};
  // Tuning files and manifests of earlier releases may name these. They now follow from the others.
  std::span<const char* const> former_knobs = {};
};

// What a planner's rule may look at, beside the problem.
struct Card {
  const jit::Architecture& architecture;
  int max_cluster;  // less than the architecture's where the choice must suit every card
};

using Launches = std::span<jit::ReadyLaunch>;

class Op {
 public:
  struct Identity {
    std::size_t index;  // in the registry
    const char* name;
    int variant;
    const char* summary;
  };

  Op(const Identity& identity, const Tables& tables, std::size_t args_size,
     std::size_t params_size);
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  virtual ~Op() = default;

  // These are the hooks of description.h, with a Box for each Problem and Config.
  virtual Box check(Call& call) const = 0;
  virtual Output shape_output(const Tensors& tensors, const lathe_tensor& output) const = 0;
  virtual Box settle(const Box& problem) const = 0;
  virtual std::vector<Box> extremes(const Box& problem) const = 0;
  virtual Box choose(const Box& problem, const Card& card) const = 0;
  virtual std::vector<Box> candidates(const Box& problem) const = 0;
  virtual const char* objection(const Box& config, const jit::Architecture& architecture) const = 0;
  virtual Plan plan(const Box& problem, const Box& config, const jit::Target& target) const = 0;
  virtual void bind(Call& call, const Box& problem, const Box& config,
                    const jit::Target& target) const = 0;
  virtual void launch(void* params, Launches launches, CUstream stream) const = 0;

  // Each is null if there is none.
  const Field* find_field(std::string_view field_name) const;
  const Argument* find_argument(Argument::Role role) const;

  // Null where the caller forces none.
  const char* forced_config(const void* args) const {
    return config_ == nullptr ? nullptr : config_->member.in<const char*>(args);
  }

  const std::size_t index;
  const char* const name;
  const int variant;
  const char* const summary;
  const std::span<const Argument> arguments;
  const std::size_t args_bytes;
  const std::size_t params_bytes;
  const std::span<const char* const> companions;
  const std::span<const char* const> former_knobs;
  const std::vector<Field> fields;  // the problem's keys, and then its sizes
  const std::vector<Field> knobs;
  const Field count;
  const Box blank_problem;  // has only its variant set

 private:
  const Argument* config_;
};

std::span<const Op* const> registry();

// Null if there is none.
const Op* find_op(std::string_view name);

}  // namespace lathe::ops
