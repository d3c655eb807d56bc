// Checks what the family's ops share: token axes, states and indices.
#pragma once

#include <initializer_list>

#include "lathe/delta.h"
#include "ops/common/overlap.h"
#include "ops/delta/problem.h"

namespace lathe::delta {

using ops::Access;

// The fields of an op's struct that place its sequences and states.
struct StateFields {
  template <class Args>
  explicit StateFields(const Args& args)
      : cu_seqlens{"cu_seqlens", args.cu_seqlens, ops::kIndices},
        initial_state{"initial_state", args.initial_state, ops::kFloats},
        final_state{"final_state", args.final_state, ops::kFloats},
        pool{"pool", args.pool, ops::kFloats},
        indices{"indices", args.indices, ops::kIndices},
        write_indices{"write_indices", args.write_indices, ops::kIndices},
        accepted{"accepted", args.accepted, ops::kIndices},
        has_initial_state{"has_initial_state", args.has_initial_state, ops::kFlags},
        first_valid_slot(args.first_valid_slot) {}

  const ops::Argument& source() const { return pool.present() ? pool : initial_state; }
  const ops::Argument& destination() const { return pool.present() ? pool : final_state; }
  const ops::Argument& destination_indices() const {
    return write_indices.present() ? write_indices : indices;
  }

  // Takes the pointers of a call that has the same shapes as the one that `all` was made for.
  void point(Sequences& all) const {
    const auto data = [](const ops::Argument& field) {
      return static_cast<char*>(field.tensor.data);
    };
    all.cu_seqlens.data = data(cu_seqlens);
    all.indices.data = data(indices);
    all.write_indices.data = data(destination_indices());
    all.accepted.data = data(accepted);
    all.has_initial_state.data = data(has_initial_state);
    all.source.data = data(source());
    all.destination.data = data(destination());
  }

  ops::Argument cu_seqlens;
  ops::Argument initial_state;
  ops::Argument final_state;
  ops::Argument pool;
  ops::Argument indices;
  ops::Argument write_indices;
  ops::Argument accepted;
  ops::Argument has_initial_state;
  int first_valid_slot;
};

IndexView index_view(const ops::Argument& argument);
StateView state_view(const ops::Argument& argument);
bool is_same_view(const lathe_tensor& a, const lathe_tensor& b);

// Fails unless it is from 1 to `most`.
int bounded(std::int64_t size, std::int64_t most, const char* tensor, const char* unit);

class Batch {
 public:
  using Shape = std::initializer_list<std::int64_t>;

  // `first` has the token axes, and then `own_axes` more. `axes` spells them out for a message.
  Batch(const ops::Argument& first, int own_axes, const char* axes, const StateFields& fields,
        ops::Data data);

  // The size of one of a tensor's own axes, once it is known to have as many as the first.
  std::int64_t own_size(const ops::Argument& argument, int axis) const;

  // A tensor with the token axes and then this shape, whose first axis is taken for the heads.
  TokenView tokens(const ops::Argument& argument, Shape own, const char* reason);

  // Outputs must not overlap it, nor it them if it is written.
  void claim(const ops::Argument& argument, Access access) { overlaps_.add(argument, access); }

  // The states have this shape after their first axis. `otherwise` is the dtype if there are none.
  Sequences states(Shape shape, const char* reason, DType otherwise);
  DType state_dtype() const { return state_dtype_; }

  // It moves in vectors along its last axis.
  void needs_alignment(const ops::Argument& argument);

  ops::OverlapCheck& overlaps() { return overlaps_; }
  BatchProblem problem() const { return problem_; }

 private:
  void check_state(const ops::Argument& state, Shape shape, const char* reason);
  IndexView per_sequence(const ops::Argument& argument, int most_axes);

  const ops::Argument& first_;
  const StateFields& fields_;
  ops::Data data_;
  int token_axes_;
  BatchProblem problem_{};
  DType state_dtype_ = DType::none;
  ops::OverlapCheck overlaps_;
};

}  // namespace lathe::delta
