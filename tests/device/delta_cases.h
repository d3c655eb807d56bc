// Runs the delta rule and the convolution through the C API, and holds them against float64.
#pragma once

#include <map>
#include <optional>

#include "conv/conv.h"
#include "delta/rule.h"
#include "tests/support/array.h"
#include "tests/support/backend.h"

namespace lathe::test {

using Table = std::vector<Values>;

enum class Axes { single, batch, packed };
enum class States { none, final_only, dense, in_place, pool };

// How a call's sequences and states are laid out.
struct Sequencing {
  std::vector<int> lengths{1};
  Axes axes = Axes::packed;
  States states = States::dense;
  int margin = 0;  // tokens before the first sequence, and after the last
  int slots = 0;
  Table indices = {};  // a row for each sequence; rows of one make a tensor of one axis
  Table write_indices = {};
  Values accepted = {};
  Values has_initial_state = {};
  int first_valid_slot = 0;
  DType index = DType::i32;
};

// Every way to give states, for sequences of these five lengths.
std::vector<Sequencing> state_layouts(const std::vector<int>& lengths);
// The same for speculative decoding, with a slot for each draft.
std::vector<Sequencing> draft_layouts();

// An array of indices, with gaps between its rows.
class Indices {
 public:
  Indices(DType dtype, const Table& rows);
  Indices(DType dtype, const Values& column);

  lathe_tensor view() const;

  Array array;
};

// The device's side of a Sequencing, and what it should come to.
class SequenceData {
 public:
  SequenceData(const Sequencing& given, DType dtype, std::int64_t state_size,
               std::mt19937_64& random, double deviation = 1);

  template <class Args>
  void describe(Args& args, std::initializer_list<std::int64_t> shape) const {
    args.struct_size = sizeof(args);
    args.cu_seqlens = cu_seqlens.view();
    if (given.states == States::pool) {
      args.pool = shaped(destination, shape);
    } else {
      if (given.states != States::final_only) args.initial_state = shaped(source(), shape);
      args.final_state = shaped(destination, shape);
    }
    args.indices = indices.view();
    args.write_indices = write_indices_.view();
    args.accepted = accepted_.view();
    args.has_initial_state = flags_.view();
    args.first_valid_slot = given.first_valid_slot;
  }

  // With the token axes that `given` asks for, and the last `own` axes of the array.
  lathe_tensor tokens(const Array& array, int own) const;
  static lathe_tensor shaped(const Array& states, std::initializer_list<std::int64_t> shape);

  int count() const { return static_cast<int>(given.lengths.size()); }
  int first(int n) const { return starts_[n]; }
  int total() const { return starts_.back() + given.margin; }
  int draft(int n) const;
  bool is_padding(int n) const;
  bool per_token() const;
  int write_slot(int n, int column) const;  // -1 for none
  int valid(double slot) const;
  Values start_of(int n) const;

  const Array& source() const { return given.states == States::dense ? initial_ : destination; }
  void upload() const;

  // Slots that are not listed must be unchanged.
  void check_states(const std::map<int, Values>& expected, double tolerance);
  // Tokens in no sequence must be unwritten, and those of padding zero.
  void check_outputs(Array& out, int heads, const std::vector<Values>& expected,
                     double tolerance) const;

  const Sequencing given;

 private:
  int read_slot(int n) const;
  bool starts_from_zero(int n) const;

  std::vector<int> starts_;
  std::int64_t state_size_;
  Array initial_;
  Indices write_indices_;
  Indices accepted_;
  Indices flags_;

 public:
  Array destination;
  Indices cu_seqlens;
  Indices indices;
};

// NaN if either holds one.
double relative_error(const Values& got, const Values& expected);

struct RuleCase {
  delta::RuleShape shape{2, 2, 4, 32, 48, DType::bf16, DType::f32};
  Sequencing sequencing = {};
  bool prefill = false;
  lathe_gate_form form = LATHE_GATES_LOG;
  DType g = DType::f32;
  DType beta = DType::f32;
  DType parameters = DType::f32;
  bool dt_bias = true;
  bool double_beta = false;
  bool l2norm = true;
  bool cyclic = false;
  double scale = 0;
  double decay = 0.02;  // the mean of -g
  double size = 1;      // of v and the states
  Spacing spacing = {};
  int checkpoint_interval = 0;
  Values checkpoint_starts = {};
  Values checkpoint_indices = {};
  bool batch_invariant = false;
  std::string config = {};
};

class RuleRun {
 public:
  explicit RuleRun(const RuleCase& wanted);

  // Good until the next call.
  lathe_gated_delta_args args();
  void upload();
  void launch();
  void check();
  // Twice, and the bits must repeat.
  void run_and_check();
  // In the last prefill's schedule.
  int listed_segments() const;

  const RuleCase given;
  std::string config = given.config;

 private:
  std::mt19937_64 random_{7};

 public:
  SequenceData sequences;
  Array q, k, v, out, g, beta, a_log, dt_bias, checkpoints;

 private:
  double tolerance(DType stored) const;
  void run_reference(int n, Values& outputs, std::map<int, Values>& states,
                     std::map<int, Values>& points) const;

  Indices checkpoint_starts_;
  Indices checkpoint_indices_;
  std::optional<Array> workspace_;
};

constexpr delta::RuleShape kSmall{1, 1, 2, 32, 48, DType::bf16, DType::f32};
constexpr delta::RuleShape kUsual{1, 1, 1, 128, 128, DType::bf16, DType::f32};

RuleCase prefill(const delta::RuleShape& shape, const Sequencing& layout);

// The configs for few sequences, for many, and for other cards.
std::vector<std::string> prefill_paths();

struct ConvCase {
  conv::ConvShape shape{72, 4, DType::bf16, DType::bf16, DType::bf16, DType::bf16, 1};
  Sequencing sequencing = {};
  int columns = 0;             // of a slot, if more than width - 1
  bool channels_last = false;  // in the states
  Spacing spacing = {};
  Spacing out_spacing = spacing;  // with channels first
  std::string config = {};
  Values checkpoint_offsets = {};
  Values checkpoint_indices = {};
};

class ConvRun {
 public:
  explicit ConvRun(const ConvCase& wanted);

  lathe_causal_conv1d_args args() const;
  void upload() const;
  void check();
  void run_and_check();

  const ConvCase given;

 private:
  std::mt19937_64 random_{7};
  int columns_;

 public:
  SequenceData sequences;
  Array x, out, weight, bias;

 private:
  Array by_channel(Array::Role role, Spacing spacing) const;
  lathe_tensor view_of(const Array& by_token, const Array& by_channel) const;

  // With channels first, the call gets these two in place of x and out.
  Array x_by_channel_;
  Array out_by_channel_;
  Indices checkpoint_offsets_{DType::i32, given.checkpoint_offsets};
  Indices checkpoint_indices_{DType::i64, given.checkpoint_indices};
};

Json problem_of(const char* op, const delta::RuleShape& shape);

}  // namespace lathe::test
