// Runs a beam search through the C API, and holds each step against float64.
#pragma once

#include <functional>
#include <optional>

#include "tests/support/array.h"
#include "tests/support/backend.h"
#include "tools/bench/beam_reference.h"

namespace lathe::test {

using SearchOptions = beam::ReferenceSearch::Options;

// Random logits.
struct LogitsCase {
  int vocabulary = 1500;
  DType dtype = DType::f32;
  beam::Bias bias = beam::Bias::none;
  Spacing spacing = {};
  std::string config = {};
  // Changes a row before it is used.
  std::function<void(Values& row, int request, int beam, int step)> shape = {};
};

struct BeamCase {
  LogitsCase logits = {};
  int beams = 4;
  int max_length = 12;
  int slots = 3;
  int requests = 3;
  DType index = DType::i32;
};

class BeamRun {
 public:
  explicit BeamRun(const BeamCase& wanted);

  // `beams` and `max_steps` of the options may be left as they are.
  void reset(int slot, SearchOptions options, int prompt_length = 0);

  // Draws logits for the requests in these slots, and checks what the step gives.
  void step(const std::vector<int>& slots, bool one_row = false, const Values& stop = {});
  void check_results(const std::vector<int>& slots);
  // Steps all slots until they are done, and once more.
  void run_to_the_end();

  lathe_beam_step_args step_args();
  const beam::ReferenceSearch& search(int slot) const { return *searches_.at(slot); }

  const BeamCase given;
  bool clears_table = false;  // whether `reset` is given the indirection table
  std::function<void(const lathe_beam_step_args&)> launch;
  Array state, logits, bias, tokens, parents, log_probs, cums, done, indirection;

 private:
  template <class Args>
  Args slot_args(const lathe_tensor& slots) const;
  beam::ReferenceSearch* search_in(int slot);
  void check_step(int request, int slot, bool was_done);

  std::mt19937_64 random_{5};
  Array slots_, stop_;
  std::optional<Array> workspace_;
  std::vector<std::optional<beam::ReferenceSearch>> searches_;
  std::vector<int> prompt_lengths_;
  std::vector<Values> table_;  // what `indirection` should hold
};

// Within a few roundings of fp32, or equal.
bool are_close(const Values& got, const Values& expected);

}  // namespace lathe::test
