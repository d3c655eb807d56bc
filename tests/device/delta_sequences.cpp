#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "tests/device/delta_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

namespace lathe::test {
namespace {

using Role = Array::Role;

Table as_table(const Values& column) {
  Table rows;
  for (const double value : column) rows.push_back({value});
  return rows;
}

std::vector<int> starts_of(const Sequencing& given) {
  std::vector<int> starts{given.margin};
  for (const int length : given.lengths) starts.push_back(starts.back() + length);
  return starts;
}

}  // namespace

std::vector<Sequencing> state_layouts(const std::vector<int>& lengths) {
  const auto pool = [&](const Values& indices, const Values& write_indices, const Values& flags,
                        int first_valid_slot, DType index) {
    return Sequencing{lengths,
                      Axes::packed,
                      States::pool,
                      2,
                      8,
                      as_table(indices),
                      as_table(write_indices),
                      {},
                      flags,
                      first_valid_slot,
                      index};
  };
  return {{lengths, Axes::packed, States::none},
          {lengths, Axes::packed, States::final_only, 3},
          {.lengths = lengths,
           .states = States::dense,
           .has_initial_state = {1, 0, 1, 0, 1},
           .index = DType::i64},
          {lengths, Axes::packed, States::in_place},
          {std::vector(3, lengths[0]), Axes::batch, States::dense},
          pool({5, 0, 7, 2, 3}, {}, {1, 1, 1, 0, 1}, 0, DType::i32),
          pool({-1, 0, 8, 2, -1}, {}, {1, 1, 1, 1, 0}, 0, DType::i32),
          pool({0, 1, 0x1p32 + 3, 2, -0x1p32 + 4}, {}, {}, 1, DType::i64),
          pool({1, 1, -1, 2, -1}, {4, 5, 6, -1, 7}, {1, 1, 1, 1, 0}, 0, DType::i64)};
}

std::vector<Sequencing> draft_layouts() {
  const Table slots{{1, 2, 3}, {6, 5, 4}, {7, 0, 8}, {0, 0, 0}, {9, 10, 11}};
  return {{{3, 3, 3, 3, 3}, Axes::batch, States::pool, 0, 12, slots, {}, {3, 0, 1, 1, 2}, {}, 1},
          {{2, 6, 3, 1, 0},
           Axes::packed,
           States::pool,
           1,
           12,
           slots,
           {},
           {4, 2, 2, 1, 1},
           {},
           1,
           DType::i64},
          {{3, 2}, Axes::packed, States::pool, 0, 8, {{7}, {7}}, {{0, 1, 2}, {3, 4, 5}}}};
}

Indices::Indices(DType dtype, const Table& rows)
    : array(rows.empty() ? DType::none : dtype,
            {std::ssize(rows), 1, rows.empty() ? 0 : std::ssize(rows[0])}, Role::input,
            {.token_gap = 1}) {
  for (std::size_t i = 0; i < rows.size(); ++i)
    array.set_row(static_cast<std::int64_t>(i), rows[i]);
  array.upload();
}

Indices::Indices(DType dtype, const Values& column) : Indices(dtype, as_table(column)) {}

lathe_tensor Indices::view() const {
  lathe_tensor tensor = array.view();
  if (tensor.rank == 0) return tensor;
  tensor.rank = tensor.shape[2] == 1 ? 1 : 2;
  tensor.shape[1] = tensor.shape[2];
  tensor.strides[1] = 1;
  return tensor;
}

SequenceData::SequenceData(const Sequencing& wanted, DType dtype, std::int64_t state_size,
                           std::mt19937_64& random, double deviation)
    : given(wanted),
      starts_(starts_of(given)),
      state_size_(state_size),
      initial_(given.states == States::dense ? dtype : DType::none, {count(), 1, state_size},
               Role::input),
      write_indices_(given.index, given.write_indices),
      accepted_(given.index, given.accepted),
      flags_(DType::flag, given.has_initial_state),
      destination(given.states == States::none ? DType::none : dtype,
                  {given.states == States::pool ? given.slots : count(), 1, state_size},
                  Role::output, {.token_gap = 16}),
      cu_seqlens(given.index,
                 given.axes == Axes::packed ? Values(starts_.begin(), starts_.end()) : Values()),
      indices(given.index, given.indices) {
  if (given.states == States::final_only) return;
  Array& start = given.states == States::dense ? initial_ : destination;
  start.fill(random, 0, deviation);
  for (int n = 0; n < count(); ++n) {
    if (starts_from_zero(n) && read_slot(n) >= 0)
      start.set_row(read_slot(n), Values(state_size, NAN));
  }
}

lathe_tensor SequenceData::tokens(const Array& array, int own) const {
  const lathe_tensor whole = array.view();
  if (whole.rank == 0) return whole;
  lathe_tensor tensor{whole.data, whole.dtype, 0, {}, {}};
  const auto add = [&](std::int64_t size, std::int64_t stride) {
    tensor.shape[tensor.rank] = size;
    tensor.strides[tensor.rank++] = stride;
  };
  if (given.axes == Axes::batch) add(count(), given.lengths[0] * whole.strides[0]);
  add(given.axes == Axes::batch ? given.lengths[0] : total(), whole.strides[0]);
  for (int axis = 3 - own; axis < 3; ++axis) add(whole.shape[axis], whole.strides[axis]);
  return tensor;
}

lathe_tensor SequenceData::shaped(const Array& states, std::initializer_list<std::int64_t> shape) {
  const lathe_tensor whole = states.view();
  if (whole.rank == 0) return whole;
  std::vector<std::int64_t> sizes{whole.shape[0]};
  sizes.insert(sizes.end(), shape);
  lathe_tensor tensor = lathe_contiguous(whole.data, static_cast<lathe_dtype>(whole.dtype),
                                         static_cast<int>(sizes.size()), sizes.data());
  tensor.strides[0] = whole.strides[0];
  return tensor;
}

int SequenceData::valid(double slot) const {
  return slot >= given.first_valid_slot && slot < given.slots ? static_cast<int>(slot) : -1;
}

int SequenceData::draft(int n) const {
  return given.accepted.empty() ? 0 : std::max(static_cast<int>(given.accepted[n]) - 1, 0);
}

int SequenceData::read_slot(int n) const {
  if (given.states != States::pool) return n;
  const Values& row = given.indices[n];
  return row.size() == 1 ? valid(row[0]) : draft(n) < std::ssize(row) ? valid(row[draft(n)]) : -1;
}

int SequenceData::write_slot(int n, int column) const {
  if (given.states != States::pool) return given.states == States::none ? -1 : n;
  const Values& row = (given.write_indices.empty() ? given.indices : given.write_indices)[n];
  return column < std::ssize(row) ? valid(row[column]) : -1;
}

bool SequenceData::per_token() const {
  return given.states == States::pool &&
         (given.write_indices.empty() ? given.indices : given.write_indices)[0].size() > 1;
}

bool SequenceData::starts_from_zero(int n) const {
  return !given.has_initial_state.empty() && given.has_initial_state[n] == 0;
}

bool SequenceData::is_padding(int n) const {
  return read_slot(n) < 0 && !(starts_from_zero(n) && write_slot(n, 0) >= 0);
}

Values SequenceData::start_of(int n) const {
  const bool zero =
      starts_from_zero(n) || given.states == States::none || given.states == States::final_only;
  return zero ? Values(state_size_) : source().given(read_slot(n));
}

void SequenceData::upload() const {
  initial_.upload();
  destination.upload();
}

void SequenceData::check_states(const std::map<int, Values>& expected, double tolerance) {
  if (given.states == States::none) return;
  destination.download();
  for (int slot = 0; slot < destination.view().shape[0]; ++slot) {
    CAPTURE(slot);
    const Values got = destination.result(slot);
    if (expected.contains(slot)) {
      CHECK(relative_error(got, expected.at(slot)) <= tolerance);
    } else {
      const Values before = destination.given(slot);
      CHECK(std::equal(got.begin(), got.end(), before.begin(), [](double a, double b) {
        return a == b || (std::isnan(a) && std::isnan(b));
      }));
    }
  }
}

void SequenceData::check_outputs(Array& out, int heads, const std::vector<Values>& expected,
                                 double tolerance) const {
  out.download();
  const auto results = [&](int begin, int end) {
    Values values;
    for (int row = begin * heads; row < end * heads; ++row) {
      const Values part = out.result(row);
      values.insert(values.end(), part.begin(), part.end());
    }
    return values;
  };
  for (const Values& outside : {results(0, given.margin), results(starts_.back(), total())}) {
    CHECK(std::all_of(outside.begin(), outside.end(),
                      [](double value) { return std::isnan(value); }));
  }
  for (int n = 0; n < count(); ++n) {
    CAPTURE(n, given.lengths[n]);
    const Values got = results(starts_[n], starts_[n + 1]);
    CHECK(relative_error(got, is_padding(n) ? Values(got.size()) : expected[n]) <= tolerance);
  }
}

double relative_error(const Values& got, const Values& expected) {
  REQUIRE(got.size() == expected.size());
  double error = 0;
  for (std::size_t i = 0; i < got.size(); ++i)
    error += (got[i] - expected[i]) * (got[i] - expected[i]);
  return error == 0 ? 0
                    : std::sqrt(error / std::inner_product(expected.begin(), expected.end(),
                                                           expected.begin(), 0.0));
}

Json problem_of(const char* op, const delta::RuleShape& shape) {
  return {{"op", op},
          {"query_heads", shape.query_heads},
          {"key_heads", shape.key_heads},
          {"value_heads", shape.value_heads},
          {"key_dim", shape.key_dim},
          {"value_dim", shape.value_dim},
          {"dtype", name_of(shape.dtype)},
          {"state_dtype", name_of(shape.state)}};
}

}  // namespace lathe::test
