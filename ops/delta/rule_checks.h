// Checks the arguments that every form of the rule has.
#pragma once

#include "ops/delta/batch.h"

namespace lathe::delta {

// Lives as long as `args`.
class CheckedRule {
 public:
  CheckedRule(const lathe_gated_delta_args& args, ops::Data data);

  Batch& batch() { return batch_; }
  const StateFields& fields() const { return fields_; }
  const RuleShape& shape() const { return shape_; }
  const RuleParams& params() const { return params_; }

 private:
  void check_tokens(const lathe_gated_delta_args& args);
  void check_gates(const lathe_gated_delta_args& args, ops::Data data);
  void check_states();
  void check_state_layout(const ops::Argument& state);
  void check_checkpoints(const lathe_gated_delta_args& args, ops::Data data);

  StateFields fields_;
  ops::Argument q_;
  Batch batch_;
  RuleShape shape_{};
  RuleParams params_{};
};

}  // namespace lathe::delta
