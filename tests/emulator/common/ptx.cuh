// The CPU's twin of kernel_sources/common/ptx.cuh, which documents each primitive.
#pragma once

#include "common/types.h"
#include "machine.h"

#define LATHE_INLINE inline
// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's own words
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
// NOLINTEND(bugprone-reserved-identifier)

namespace lathe::emulator {

inline Machine* machine = nullptr;

template <u32... kNumbers>
struct Numbers {};

template <u32 kCount, u32... kNumbers>
constexpr auto numbers_below() {
  if constexpr (kCount == 0) {
    return Numbers<kNumbers...>{};
  } else {
    return numbers_below<kCount - 1, kCount - 1, kNumbers...>();
  }
}

template <auto kKernel, class... Parameters>
constexpr Entry entry_with(const char* name, void (* /*kernel*/)(Parameters...)) {
  const auto run = [](Machine* running, const void* const* arguments) {
    machine = running;
    [&]<u32... kNumbers>(Numbers<kNumbers...>) {
      kKernel(*static_cast<const Parameters*>(arguments[kNumbers])...);
    }
    (numbers_below<sizeof...(Parameters)>());
  };
  return {run, sizeof...(Parameters), {sizeof(Parameters)...}, name};
}

template <auto kKernel>
constexpr Entry entry_of(const char* name) {
  return entry_with<kKernel>(name, kKernel);
}

template <class To, class From>
To reinterpret(From from) {
  To to{};
  __builtin_memcpy(&to, &from, smaller(sizeof(To), sizeof(From)));
  return to;
}

inline u32 f16_bits(float value) {
  const u32 sign = reinterpret<u32>(value) >> 16 & 0x8000U;
  const float size = __builtin_fabsf(value);
  if (__builtin_isnan(size)) return 0x7fffU;
  if (size >= 65520.0F) return sign | 0x7c00U;
  const int exponent = larger(static_cast<int>(reinterpret<u32>(size) >> 23) - 127, -14);
  // Beside this number, fp32's last bit is fp16's, so the sum is rounded as fp16 would be.
  const u32 large = (exponent + 127 + 13) << 23;
  const u32 steps = reinterpret<u32>(size + reinterpret<float>(large)) - large;
  return sign | (((exponent + 14) << 10) + steps);
}

inline u32 bf16_bits(float value) {
  const u32 bits = reinterpret<u32>(value);
  return __builtin_isnan(value) ? 0x7fffU : (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
}

}  // namespace lathe::emulator

namespace lathe::ptx {

using emulator::machine;
using emulator::reinterpret;

inline u32 thread_index() { return machine->thread_index(); }
inline u32 block_index() { return machine->block_index(); }
inline u32 block_count() { return machine->block_count(); }
inline char* shared_memory() { return machine->shared_memory(); }
inline void wait_for_prior_grid() { machine->wait_for_prior_grid(); }
inline void release_next_grid() {}

template <class T>
T load(const T* address) {
  machine->check_access(address, sizeof(T), alignof(T), "load");
  return *address;
}

// Before the wait it is stale, and so nonsense.
template <class T>
T peek(const T* address) {
  return machine->check_peek(address, sizeof(T)) ? *address : static_cast<T>(*address + 1);
}

template <class T>
void store(T* address, T value) {
  machine->check_access(address, sizeof(T), alignof(T), "store");
  *address = value;
}

inline Word load_word(const void* address) { return load(static_cast<const Word*>(address)); }
inline void store_word(void* address, Word word) { store(static_cast<Word*>(address), word); }
inline void store_word_for_later(void* address, Word word) { store_word(address, word); }

inline u32 add(u32* counter, u32 amount) {
  store(counter, load(counter) + amount);
  return *counter - amount;
}

inline u32 add_in_order(u32* counter, u32 amount) { return add(counter, amount); }

inline void prefetch_to_l2(const void* address, u32 bytes) {
  machine->check_prefetch(address, bytes);
}

inline void prefetch_line(const void* address) { machine->check_prefetch(address, 1); }

inline void copy_async(Word* shared, const void* global, bool wanted) {
  machine->copy_async(shared, global, kWordBytes, wanted);
}

inline void copy_async_past_l1(Word* shared, const void* global, bool wanted) {
  copy_async(shared, global, wanted);
}

inline void copy_float_async(float* shared, const void* global, bool wanted) {
  if (wanted) machine->copy_async(shared, global, sizeof(float), true);
}

inline void commit_copies() { machine->commit_copies(); }

template <int kPending>
void wait_for_copies() {
  machine->wait_for_copies(kPending);
}

template <class T>
T shuffle_xor(T value, int mask) {
  const u32 source = (thread_index() ^ mask) % kWarpSize;
  return reinterpret<T>(machine->exchange(reinterpret<u64>(value))[source]);
}

inline u32 shuffle(u32 value, int lane) {
  return static_cast<u32>(machine->exchange(value)[lane & (kWarpSize - 1)]);
}

inline u32 sum_in_warp(u32 value) {
  for (int mask = 1; mask < kWarpSize; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

inline u32 largest_in_warp(u32 value) {
  const u64* values = machine->exchange(value);
  for (int lane = 0; lane < kWarpSize; ++lane)
    value = larger(value, static_cast<u32>(values[lane]));
  return value;
}

inline u32 ballot(bool vote) {
  const u64* votes = machine->exchange(vote ? 1 : 0);
  u32 mask = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) mask |= static_cast<u32>(votes[lane]) << lane;
  return mask;
}

inline void sync_warp() { machine->exchange(0); }

template <bool kTransposed>
void load_quarters(u32 (&tile)[4], const char* row) {
  machine->load_quarters(tile, row, kTransposed);
}

template <bool kTransposed>
void store_quarters(char* row, const u32 (&tile)[4]) {
  machine->store_quarters(row, tile, kTransposed);
}

template <DType T = DType::f16>
void multiply_add(float* sum, const u32 (&a)[4], u32 left, u32 right) {
  machine->multiply_add(sum, a, left, right, T);
}

inline void multiply_add_left(float* sum, u32 upper, u32 lower, u32 b) {
  multiply_add<DType::bf16>(sum, {upper, lower, 0, 0}, b, 0);
}

inline void multiply_add_tf32(float* sum, const u32 (&a)[4], u32 left, u32 right) {
  machine->multiply_add(sum, a, left, right, DType::f32);
}

inline u32 round_to_tf32(float value) {
  return __builtin_isnan(value) ? 0x7fffe000U : (reinterpret<u32>(value) + 0x1000U) & ~0x1fffU;
}

inline u32 operand_address(const char* shared) { return (shared - shared_memory()) / kWordBytes; }

template <bool kTransposed, DType T = DType::f16>
void start_product(float (&sums)[32], const u32 (&a)[4], u32 b, bool adds) {
  machine->start_product(sums, a, 0, b, kTransposed, false, adds, T);
}

template <bool kTransposed, bool kByWords = false>
void start_product(float (&sums)[32], u32 a, u32 b, bool adds) {
  machine->start_product(sums, nullptr, a, b, kTransposed, kByWords, adds, DType::f16);
}

inline void pin(float (&/*sums*/)[32]) {}
inline void pin(u32 (&/*a*/)[4]) {}
inline u32 hidden(u32 value) { return value; }
inline void fence_registers() {}
inline void fence_operands() {}
inline void commit_products() { machine->commit_products(); }

template <int kPending>
void wait_for_products() {
  machine->wait_for_products(kPending);
}

template <int kRegisters>
void give_up_registers() {}

template <int kRegisters>
void take_registers() {}

inline void sync_block() { machine->sync_block(); }
inline u32 add_shared(u32* counter, u32 amount) { return (*counter += amount) - amount; }
inline void sync_on(u32 barrier, u32 threads) { machine->sync_on(barrier, threads, false); }
inline bool any_on(u32 barrier, u32 threads, bool vote) {
  return machine->sync_on(barrier, threads, vote);
}
inline void cluster_arrive() { machine->cluster_arrive(); }
inline void cluster_wait() { machine->cluster_wait(); }
inline void init_barrier(u64* barrier, u32 arrivals = 1) {
  machine->init_barrier(barrier, arrivals);
}
inline void arrive(u64* barrier) { machine->expect_bytes(barrier, 0); }
inline void expect_bytes(u64* barrier, u32 bytes) { machine->expect_bytes(barrier, bytes); }
inline void wait_for_phase(u64* barrier, u32 parity) {
  machine->wait_for_phase(barrier, parity, false);
}
inline void meet_at(u64* barrier) {
  wait_for_phase(barrier, machine->expect_bytes(barrier, 0) % 2);
}
inline void wait_for_messages(u64* barrier, u32 parity) {
  machine->wait_for_phase(barrier, parity, true);
}

template <class T>
void send_to_block(u32 rank, T* slot, T value, u64* barrier) {
  machine->send_to_block(rank, slot, reinterpret<Word>(value), sizeof(T), barrier);
}

inline bool is_elected() { return shuffle(thread_index(), 0) == thread_index(); }

inline void load_box(char* shared, const TensorMap& map, Corner corner, u64* barrier) {
  machine->load_box(shared, map, corner, barrier);
}

inline void load_bytes(void* shared, const void* global, u32 bytes, u64* barrier) {
  machine->load_bytes(static_cast<char*>(shared), static_cast<const Word*>(global), bytes, barrier);
}

inline void store_box(const char* shared, const TensorMap& map, Corner corner) {
  machine->store_box(shared, map, corner);
}

inline void wait_for_stored_boxes() { machine->wait_for_stored_boxes(); }
inline void wait_for_landed_boxes() { machine->wait_for_landed_boxes(); }

inline u32 funnel_right(u32 low, u32 high, u32 bits) {
  return static_cast<u32>((u64{high} << 32 | low) >> bits % 32);
}

inline u32 count_ones(u32 bits) { return bits == 0 ? 0 : 1 + count_ones(bits & (bits - 1)); }
inline float float_from_bits(u32 bits) { return reinterpret<float>(bits); }
inline u32 bits_of(float value) { return reinterpret<u32>(value); }
inline double double_from_bits(u64 bits) { return reinterpret<double>(bits); }
inline u64 bits_of(double value) { return reinterpret<u64>(value); }

inline float float_from_f16(u16 bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float size = static_cast<float>(exponent == 0 ? fraction : fraction + 1024) *
               reinterpret<float>((larger(exponent, 1) - 25 + 127) << 23);
  if (exponent == 31) size = fraction == 0 ? __builtin_inff() : __builtin_nanf("");
  return (bits & 0x8000U) != 0 ? -size : size;
}

inline u32 round_to_f16_pair(float low, float high) {
  return emulator::f16_bits(low) | emulator::f16_bits(high) << 16;
}

inline u32 round_to_bf16_pair(float low, float high) {
  return emulator::bf16_bits(low) | emulator::bf16_bits(high) << 16;
}

// A GPU gives one NaN, which has no sign.
inline float fma(float a, float b, float c) {
  const float sum = __builtin_fmaf(a, b, c);
  return __builtin_isnan(sum) ? __builtin_nanf("") : sum;
}
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float size(float value) { return __builtin_fabsf(value); }

#if LATHE_ARCH >= 890
constexpr bool kHasFp8 = true;
#else
constexpr bool kHasFp8 = false;
#endif

inline u32 round_to_e4m3(float a, float b, float c, float d) {
  const auto code_of = [](float value) -> u32 {
    if (__builtin_isnan(value)) return 0x7f;
    const float size = __builtin_fminf(__builtin_fabsf(value), 448);
    const int octave = __builtin_ilogbf(__builtin_fmaxf(size, 0x1p-6F));
    const auto steps = static_cast<u32>(__builtin_rintf(__builtin_ldexpf(size, 3 - octave)));
    return steps + 8 * (octave + 6) + (__builtin_signbit(value) != 0 ? 0x80 : 0);
  };
  return code_of(a) | code_of(b) << 8 | code_of(c) << 16 | code_of(d) << 24;
}

inline int round_to_int(float value) {
  return __builtin_isnan(value) ? 0 : static_cast<int>(__builtin_rintf(value));
}

inline float clamp_size(float value, float most) {
  return __builtin_fabsf(value) > most ? __builtin_copysignf(most, value) : value;
}

inline float min(float a, float b) { return __builtin_fminf(a, b); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }

inline float max_size(float a, float b) {
  return __builtin_fmaxf(__builtin_fabsf(a), __builtin_fabsf(b));
}

template <DType T>
u32 max_size_pairs(u32 a, u32 b) {
  const auto own = [](u32 bits) {
    return (bits & 0x7fffU) > (T == DType::f16 ? 0x7c00U : 0x7f80U) ? 0 : bits & 0x7fffU;
  };
  return larger(own(a), own(b)) | larger(own(a >> 16), own(b >> 16)) << 16 |
         ((a ^ b) & 0x80008000U);
}

inline u32 multiply_pairs(u32 a, u32 b) {
  return round_to_f16_pair(float_from_f16(a) * float_from_f16(b),
                           float_from_f16(a >> 16) * float_from_f16(b >> 16));
}

inline u32 multiply_bf16_pairs(u32 a, u32 b) {
  return round_to_bf16_pair(float_from_bits(a << 16) * float_from_bits(b << 16),
                            float_from_bits(a & 0xffff0000) * float_from_bits(b & 0xffff0000));
}

inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    return fma(float_from_f16(a >> shift), float_from_f16(b >> shift), float_from_f16(c >> shift));
  };
  return round_to_f16_pair(half(0), half(16));
}

inline float rsqrt(float value) { return 1 / __builtin_sqrtf(value); }
inline double rsqrt(double value) { return 1 / __builtin_sqrt(value); }
inline float exp2(float value) { return __builtin_exp2f(value); }
inline float exp(float value) { return __builtin_expf(value); }
inline double exp(double value) { return __builtin_exp(value); }
inline float log(float value) { return __builtin_logf(value); }
inline float pow(float base, float exponent) { return __builtin_powf(base, exponent); }
inline float log1p(float value) { return __builtin_log1pf(value); }
inline float reciprocal(float value) { return 1 / value; }
inline double reciprocal(double value) { return 1 / value; }

}  // namespace lathe::ptx

// For users' templates.
struct IndexAlongX {
  lathe::u32 x;
};
#define threadIdx (IndexAlongX{lathe::ptx::thread_index()})
#define blockIdx (IndexAlongX{lathe::ptx::block_index()})
