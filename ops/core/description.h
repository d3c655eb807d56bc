// What a family writes for each op. Every hook is required, so a misspelt one does not compile.
#pragma once

#include <concepts>
#include <vector>

#include "ops/core/call.h"
#include "ops/core/op.h"
#include "ops/core/output.h"

namespace lathe::ops {

// These are pure: no GPU and no I/O.
template <class D>
concept Planner = requires(typename D::Problem& unsettled, const typename D::Problem& problem,
                           const typename D::Config& config, const Card& card,
                           const jit::Target& target) {
  // Works out the derived fields, and refuses keys that do not go together.
  { D::settle(unsettled) } -> std::same_as<void>;
  // Warm-up visits the counts that are powers of two. Where another size matters too, this gives
  // problems of the same count that reach the kernels and the workspace for its other values.
  { D::extremes(problem) } -> std::same_as<std::vector<typename D::Problem>>;
  // The rule. Its Config must be one that warm-up visits, and never depends on the SM count.
  { D::choose(problem, card) } -> std::same_as<typename D::Config>;
  // What a sweep tries, legal or not.
  { D::candidates(problem) } -> std::same_as<std::vector<typename D::Config>>;
  // Why a Config is not legal, or null.
  { D::objection(config, card.architecture) } -> std::same_as<const char*>;
  { D::plan(problem, config, target) } -> std::same_as<Plan>;
};

template <class D>
concept Description = Planner<D> &&
    requires(Call& call, const typename D::Args& args, typename D::Params& params,
             const typename D::Problem& problem, const typename D::Config& config,
             const jit::Target& target, const lathe_tensor& output, Launches launches,
             CUstream stream) {
  { D::kTables } -> std::same_as<const Tables&>;
  // Checks what the table of arguments cannot say, and fills in the params.
  { D::check(call, args, params) } -> std::same_as<typename D::Problem>;
  // The shape and dtype for one of the outputs in `args`, from the inputs.
  { D::shape_output(call, args, output) } -> std::same_as<Output>;
  // Fills in the params that follow from the Config.
  { D::bind(call, problem, config, target, params) } -> std::same_as<void>;
  // The only hook that a repeated call runs. Most ops need just launch_in_turn.
  { D::launch(params, launches, stream) } -> std::same_as<void>;
};

template <class Params>
void launch_in_turn(const Params& params, Launches launches, CUstream stream) {
  for (jit::ReadyLaunch& launch : launches) launch(&params, stream);
}

template <Description D>
class DescribedOp final : public Op {
  using Args = typename D::Args;
  using Problem = typename D::Problem;
  using Config = typename D::Config;
  using Params = typename D::Params;

 public:
  explicit DescribedOp(const Identity& identity)
      : Op(identity, D::kTables, sizeof(Args), sizeof(Params)) {}

  Box check(Call& call) const override {
    return Box::of(D::check(call, args_of(call), params_of(call)));
  }
  Output shape_output(const Tensors& tensors, const lathe_tensor& output) const override {
    return D::shape_output(tensors, args_of(tensors), output);
  }
  Box settle(const Box& problem) const override {
    auto settled = problem.as<Problem>();
    D::settle(settled);
    return Box::of(settled);
  }
  std::vector<Box> extremes(const Box& problem) const override {
    return boxed(D::extremes(problem.as<Problem>()));
  }
  Box choose(const Box& problem, const Card& card) const override {
    return Box::of(D::choose(problem.as<Problem>(), card));
  }
  std::vector<Box> candidates(const Box& problem) const override {
    return boxed(D::candidates(problem.as<Problem>()));
  }
  const char* objection(const Box& config, const jit::Architecture& architecture) const override {
    return D::objection(config.as<Config>(), architecture);
  }
  Plan plan(const Box& problem, const Box& config, const jit::Target& target) const override {
    return D::plan(problem.as<Problem>(), config.as<Config>(), target);
  }
  void bind(Call& call, const Box& problem, const Box& config,
            const jit::Target& target) const override {
    D::bind(call, problem.as<Problem>(), config.as<Config>(), target, params_of(call));
  }
  void launch(void* params, Launches launches, CUstream stream) const override {
    D::launch(*static_cast<Params*>(params), launches, stream);
  }

 private:
  static const Args& args_of(const Tensors& call) { return *static_cast<const Args*>(call.args()); }
  static Params& params_of(Call& call) { return *static_cast<Params*>(call.params()); }

  template <class T>
  static std::vector<Box> boxed(const std::vector<T>& values) {
    std::vector<Box> boxes;
    boxes.reserve(values.size());
    for (const T& value : values) boxes.push_back(Box::of(value));
    return boxes;
  }
};

}  // namespace lathe::ops
