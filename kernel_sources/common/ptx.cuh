// The one home of inline assembly and intrinsics. The tests' emulator replaces this file and no
// other, so a new primitive needs a twin there and a conformance test.
#pragma once

#include "common/types.h"

#define LATHE_INLINE __forceinline__

namespace lathe::ptx {

// ---- Position

LATHE_INLINE u32 thread_index() { return threadIdx.x; }
LATHE_INLINE u32 block_index() { return blockIdx.x; }

LATHE_INLINE char* shared_memory() {
  extern __shared__ Word dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

LATHE_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// ---- Dependent launch

// Must precede every load and store of global memory: the kernel before may still be running.
LATHE_INLINE void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start. Its own wait still lasts until this grid has finished.
LATHE_INLINE void release_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Global memory

template <class T>
LATHE_INLINE T load(const T* address) {
  return *address;
}

template <class T>
LATHE_INLINE void store(T* address, T value) {
  *address = value;
}

// With no cache hint: on Hopper, L1::no_allocate and .cs both cost a copy 2 to 3% of its bandwidth.
LATHE_INLINE Word load_word(const void* address) {
  Word word;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.part[0]), "=r"(word.part[1]), "=r"(word.part[2]), "=r"(word.part[3])
               : "l"(address)
               : "memory");
  return word;
}

LATHE_INLINE void store_word(void* address, Word word) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(word.part[0]),
               "r"(word.part[1]), "r"(word.part[2]), "r"(word.part[3])
               : "memory");
}

// A hint over whole words. It returns no data and L2 is coherent, so it may precede the wait.
LATHE_INLINE void prefetch_to_l2(const void* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// ---- Asynchronous copies from global to shared memory

// Copies one word, or writes zeros and reads nothing if `wanted` is false. It goes through L1:
// with .cg, a backward norm on an H100 took 9% longer.
LATHE_INLINE void copy_async(Word* shared, const void* global, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(wanted ? 16 : 0)
               : "memory");
}

LATHE_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are still in flight.
template <int kPending>
LATHE_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Warps: all 32 lanes take part

LATHE_INLINE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0U, value, lane); }

template <class T>
LATHE_INLINE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

LATHE_INLINE u32 ballot(bool vote) { return __ballot_sync(~0U, vote); }

// ---- Blocks and clusters

LATHE_INLINE void sync_block() { __syncthreads(); }

// Orders no memory but the barriers that init_barrier set up before it.
LATHE_INLINE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

LATHE_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// An mbarrier whose phases each end after one expect_bytes and that many bytes.
LATHE_INLINE void init_barrier(u64* barrier) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;\n"
      "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(barrier))
      : "memory");
}

LATHE_INLINE void expect_bytes(u64* barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Waits for the end of the phase whose number has this parity.
LATHE_INLINE void wait_for_phase(u64* barrier, u32 parity) {
  u32 done;
  do {
    asm volatile(
        "{ .reg .pred p;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
  } while (done == 0);
}

LATHE_INLINE u32 address_in_block(const void* shared, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// Stores to `slot` in block `rank` of the cluster, and counts the bytes on that block's `barrier`.
LATHE_INLINE void send_to_block(u32 rank, float* slot, float value, u64* barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                   address_in_block(slot, rank)),
               "f"(value), "r"(address_in_block(barrier, rank))
               : "memory");
}

LATHE_INLINE void send_to_block(u32 rank, double* slot, double value, u64* barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(
                   address_in_block(slot, rank)),
               "d"(value), "r"(address_in_block(barrier, rank))
               : "memory");
}

// ---- Bits and numbers

// The low half of high:low >> bits, for bits below 32.
LATHE_INLINE u32 funnel_right(u32 low, u32 high, u32 bits) {
  return __funnelshift_r(low, high, bits);
}

LATHE_INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
LATHE_INLINE u32 bits_of(float value) { return __float_as_uint(value); }
LATHE_INLINE double double_from_bits(u64 bits) { return __longlong_as_double(bits); }
LATHE_INLINE u64 bits_of(double value) { return __double_as_longlong(value); }

LATHE_INLINE float float_from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

LATHE_INLINE u32 round_to_f16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

LATHE_INLINE u32 round_to_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The compiler is told not to fuse on its own, so that the source alone decides a result's bits.
LATHE_INLINE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
LATHE_INLINE double fma(double a, double b, double c) { return __fma_rn(a, b, c); }

LATHE_INLINE float rsqrt(float value) { return ::rsqrtf(value); }
LATHE_INLINE double rsqrt(double value) { return ::rsqrt(value); }
LATHE_INLINE float exp(float value) { return __expf(value); }
LATHE_INLINE double exp(double value) { return ::exp(value); }
LATHE_INLINE float reciprocal(float value) { return __fdividef(1.0F, value); }
LATHE_INLINE double reciprocal(double value) { return 1.0 / value; }

}  // namespace lathe::ptx
