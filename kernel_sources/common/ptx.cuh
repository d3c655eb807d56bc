// The one home of inline assembly and intrinsics. The tests' emulator replaces this file and no
// other, so a new primitive needs a twin there and a conformance test.
#pragma once

#include "common/types.h"

#define LATHE_INLINE __forceinline__

// The architecture whose instructions are used. LATHE_PLAN_AS makes it another than the card's.
#ifndef LATHE_ARCH
#define LATHE_ARCH __CUDA_ARCH__
#endif

namespace lathe::ptx {

// ---- Position

LATHE_INLINE u32 thread_index() { return threadIdx.x; }
LATHE_INLINE u32 block_index() { return blockIdx.x; }

LATHE_INLINE u32 block_count() { return gridDim.x; }

LATHE_INLINE char* shared_memory() {
  extern __shared__ __attribute__((aligned(1024))) Word dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

LATHE_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// ---- Dependent launch

// Must precede every load and store of global memory: the kernel before may still be running.
LATHE_INLINE void wait_for_prior_grid() {
#if LATHE_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start. Its own wait still lasts until this grid has finished.
LATHE_INLINE void release_next_grid() {
#if LATHE_ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Global memory

template <class T>
LATHE_INLINE T load(const T* address) {
  return *address;
}

// A load that may precede the wait, and so may be stale: good for choosing what to prefetch, and
// for nothing else. It leaves no line in L1 for a later load to find.
template <class T>
LATHE_INLINE T peek(const T* address) {
  return *const_cast<const volatile T*>(address);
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

// For what nothing reads soon: L2 drops it before other data.
LATHE_INLINE void store_word_for_later(void* address, Word word) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(word.part[0]),
               "r"(word.part[1]), "r"(word.part[2]), "r"(word.part[3])
               : "memory");
}

// Returns what was there before, and orders nothing.
LATHE_INLINE u32 add(u32* counter, u32 amount) { return atomicAdd(counter, amount); }

// Returns what was there before. Whoever adds later sees this thread's earlier writes, and those of
// the threads that it has met at a barrier.
LATHE_INLINE u32 add_in_order(u32* counter, u32 amount) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount)
               : "memory");
  return before;
}

// A hint over whole words. It returns no data and L2 is coherent, so it may precede the wait.
LATHE_INLINE void prefetch_to_l2(const void* address, u32 bytes) {
#if LATHE_ARCH >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The same for one line of 128 bytes. Unlike the other, all lanes can ask at once.
LATHE_INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Asynchronous copies from global to shared memory

// Copies one word, or writes zeros and reads nothing if `wanted` is false. It goes through L1:
// with .cg, a backward norm on an H100 took 9% longer.
LATHE_INLINE void copy_async(Word* shared, const void* global, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(wanted ? 16 : 0)
               : "memory");
}

// The same past L1, for kernels whose shared memory leaves little of it.
LATHE_INLINE void copy_async_past_l1(Word* shared, const void* global, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(wanted ? 16 : 0)
               : "memory");
}

// This one writes nothing unless it is wanted, and needs no branch for that.
LATHE_INLINE void copy_float_async(float* shared, const void* global, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(wanted ? 1 : 0)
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

LATHE_INLINE u32 sum_in_warp(u32 value) { return __reduce_add_sync(~0U, value); }
LATHE_INLINE u32 largest_in_warp(u32 value) { return __reduce_max_sync(~0U, value); }

LATHE_INLINE void sync_warp() { __syncwarp(); }

// ---- Tensor cores: fp16 or bf16 operands, and fp32 sums
//
// A 16x16 tile is four 8x8 quarters: top left, bottom left, top right, bottom right. Lane 4g + q
// holds row g, columns 2q and 2q + 1 of each, in one register as an operand and in two as a sum.

// Lane 8i + r points to row r of quarter i. With kTransposed, each quarter is transposed.
template <bool kTransposed>
LATHE_INLINE void load_quarters(u32 (&tile)[4], const char* row) {
#define LATHE_LDMATRIX(modifier)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(tile[0]), "=r"(tile[1]), "=r"(tile[2]), "=r"(tile[3])                   \
               : "r"(shared_address(row))                                                     \
               : "memory")
  if constexpr (kTransposed) {
    LATHE_LDMATRIX(".trans");
  } else {
    LATHE_LDMATRIX("");
  }
}

// From sm_90 on.
template <bool kTransposed>
LATHE_INLINE void store_quarters(char* row, const u32 (&tile)[4]) {
#define LATHE_STMATRIX(modifier)                                                 \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier                          \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
               "r"(tile[0]), "r"(tile[1]), "r"(tile[2]), "r"(tile[3])            \
               : "memory")
  if constexpr (kTransposed) {
    LATHE_STMATRIX(".trans");
  } else {
    LATHE_STMATRIX("");
  }
}

// sum += a b^T, for 8 rows of b, whose left and right quarters are given. Were it not volatile, the
// compiler would move it into a branch that only some lanes take, where it hangs.
template <DType T = DType::f16>
LATHE_INLINE void multiply_add(float* sum, const u32 (&a)[4], u32 left, u32 right) {
#define LATHE_MMA(shape, type)                                                        \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(left), "r"(right))
  if constexpr (T == DType::f16) {
    LATHE_MMA("m16n8k16", "f16");
  } else {
    LATHE_MMA("m16n8k16", "bf16");
  }
}

// The same in bf16, with only the left halves of a and b.
LATHE_INLINE void multiply_add_left(float* sum, u32 upper, u32 lower, u32 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(upper), "r"(lower), "r"(b));
}

// The same for 16x8 and 8x8 in tf32. In place of two neighbours, a lane has columns q and q + 4.
LATHE_INLINE void multiply_add_tf32(float* sum, const u32 (&a)[4], u32 left, u32 right) {
  LATHE_MMA("m16n8k8", "tf32");
}

LATHE_INLINE u32 round_to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// ---- Warp groups: four warps together, on sm_90 alone
//
// A product has 64x64 sums, 16 rows to a warp, and is 16 deep. Operands in shared memory lie in
// panels, as common/panel.cuh lays them out, and are named by their address in words.

LATHE_INLINE u32 operand_address(const char* shared) { return shared_address(shared) / kWordBytes; }

// Both strides are those of eight 128-byte rows, and the swizzle is the 128-byte one.
LATHE_INLINE u64 operand_descriptor(u32 address) {
  return u64{1} << 62 | u64{64} << 32 | (address + (64 << 16));
}

// With no swizzle. Eight rows of a word lie 8 words from the next eight, and 64 from the next
// word's. The descriptor's first stride is that along the product's depth.
LATHE_INLINE u64 descriptor_by_words(u32 address, bool transposed) {
  return u64{transposed ? 64U : 8U} << 32 | (address + ((transposed ? 8 : 64) << 16));
}

#define LATHE_EIGHT(x, i)                                                                     \
  "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3]), "+f"(x[i + 4]), "+f"(x[i + 5]), \
      "+f"(x[i + 6]), "+f"(x[i + 7])
#define LATHE_SUMS(x) LATHE_EIGHT(x, 0), LATHE_EIGHT(x, 8), LATHE_EIGHT(x, 16), LATHE_EIGHT(x, 24)
#define LATHE_WGMMA(type)                                                               \
  "{ .reg .pred adds; setp.ne.u32 adds, %32, 0;\n"                                      \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                           \
  " {%0, %1, %2, %3, %4, %5, %6, %7, "                                                  \
  "%8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, " \
  "%25, %26, %27, %28, %29, %30, %31}, "

// sums = a b^T, or a b with kTransposed, plus what they held if `adds`. Until the wait, neither the
// sums nor the operands may be touched.
template <bool kTransposed, DType T = DType::f16>
LATHE_INLINE void start_product(float (&sums)[32], const u32 (&a)[4], u32 b, bool adds) {
#define LATHE_FROM_REGISTERS(type)                                               \
  asm volatile(LATHE_WGMMA(type) "{%33, %34, %35, %36}, %37, adds, 1, 1, %38; }" \
               : LATHE_SUMS(sums)                                                \
               : "r"(u32{adds}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),     \
                 "l"(operand_descriptor(b)), "n"(int{kTransposed}))
  if constexpr (T == DType::f16) {
    LATHE_FROM_REGISTERS("f16");
  } else {
    LATHE_FROM_REGISTERS("bf16");
  }
}

template <bool kTransposed, bool kByWords = false>
LATHE_INLINE void start_product(float (&sums)[32], u32 a, u32 b, bool adds) {
  asm volatile(LATHE_WGMMA("f16") "%33, %34, adds, 1, 1, 0, %35; }"
               : LATHE_SUMS(sums)
               : "r"(u32{adds}), "l"(operand_descriptor(a)),
                 "l"(kByWords ? descriptor_by_words(b, kTransposed) : operand_descriptor(b)),
                 "n"(int{kTransposed}));
}

// Keeps the compiler from moving work on these registers across a fence or a wait.
LATHE_INLINE void pin(float (&sums)[32]) { asm volatile("" : LATHE_SUMS(sums)::"memory"); }
LATHE_INLINE void pin(u32 (&a)[4]) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

// Returns its argument, but hides that from the compiler, which then cannot hoist its uses.
LATHE_INLINE u32 hidden(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Between writes to registers and the products that use them.
LATHE_INLINE void fence_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Between this thread's writes to shared memory and the barrier before products read them, or the
// copy engine reads or overwrites them.
LATHE_INLINE void fence_operands() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

LATHE_INLINE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
LATHE_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

template <int kRegisters>
LATHE_INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
LATHE_INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Blocks and clusters

LATHE_INLINE void sync_block() { __syncthreads(); }

// Returns what was there before.
LATHE_INLINE u32 add_shared(u32* counter, u32 amount) { return atomicAdd(counter, amount); }

// Barriers 1 to 15, for whole warps. All `threads` must come from the same place in the code.
LATHE_INLINE void sync_on(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same, which also tells whether any of them votes yes.
LATHE_INLINE bool any_on(u32 barrier, u32 threads, bool vote) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(u32{vote})
      : "memory");
  return any != 0;
}

// Orders no memory but the barriers that init_barrier set up before it.
LATHE_INLINE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

LATHE_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// An mbarrier. A phase ends after this many calls of arrive or expect_bytes, and the bytes
// expected.
LATHE_INLINE void init_barrier(u64* barrier, u32 arrivals = 1) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
#if LATHE_ARCH >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

LATHE_INLINE void arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

LATHE_INLINE void expect_bytes(u64* barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Waits for the end of the phase whose number has this parity. The next must not end meanwhile.
LATHE_INLINE void wait_for_phase(u64* barrier, u32 parity) {
#if LATHE_ARCH >= 900
#define LATHE_TRY_PHASE "mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"
#else
// This one returns at once, and a warp that spins would take issue slots from those it waits for.
#define LATHE_TRY_PHASE "mbarrier.test_wait.parity.shared.b64 p, [%1], %2; @!p nanosleep.u32 32;"
#endif
  u32 done;
  do {
    asm volatile("{ .reg .pred p; " LATHE_TRY_PHASE " selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
  } while (done == 0);
}

// The same for a phase that counts other blocks' messages. They release at the cluster's scope, so
// it must acquire at that too.
LATHE_INLINE void wait_for_messages(u64* barrier, u32 parity) {
  u32 done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
  } while (done == 0);
}

// Arrives, and waits for the end of that phase.
LATHE_INLINE void meet_at(u64* barrier) {
#if LATHE_ARCH >= 900
#define LATHE_TRY_STATE "mbarrier.try_wait.shared.b64 p, [%0], state;"
#else
#define LATHE_TRY_STATE "mbarrier.test_wait.shared.b64 p, [%0], state; @!p nanosleep.u32 32;"
#endif
  asm volatile(
      "{ .reg .pred p; .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];\n"
      "again: " LATHE_TRY_STATE " @!p bra again; }" ::"r"(shared_address(barrier))
      : "memory");
  __syncwarp();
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

LATHE_INLINE void send_to_block(u32 rank, Word* slot, Word value, u64* barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address_in_block(slot, rank)),
      "r"(value.part[0]), "r"(value.part[1]), "r"(value.part[2]), "r"(value.part[3]),
      "r"(address_in_block(barrier, rank))
      : "memory");
}

// ---- The copy engine, from sm_90 on: one thread moves a box of a tensor to or from a panel

// True for the same one lane each time.
LATHE_INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// What lies outside the tensor becomes zero. The whole box's bytes are counted on the barrier.
LATHE_INLINE void load_box(char* shared, const TensorMap& map, Corner corner, u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3]),
      "r"(shared_address(barrier))
      : "memory");
}

// Whole words, as they lie.
LATHE_INLINE void load_bytes(void* shared, const void* global, u32 bytes, u64* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

// What lies outside the tensor is left out.
LATHE_INLINE void store_box(const char* shared, const TensorMap& map, Corner corner) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3])
      : "memory");
}

// Until the boxes that this thread stores have left shared memory.
LATHE_INLINE void wait_for_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Until they have arrived in global memory.
LATHE_INLINE void wait_for_landed_boxes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// ---- Bits and numbers

// The low half of high:low >> bits, for bits below 32.
LATHE_INLINE u32 funnel_right(u32 low, u32 high, u32 bits) {
  return __funnelshift_r(low, high, bits);
}

LATHE_INLINE u32 count_ones(u32 bits) { return __popc(bits); }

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

constexpr bool kHasFp8 = LATHE_ARCH >= 890;

// The first one is the lowest byte. Past the largest finite number, it gives that.
LATHE_INLINE u32 round_to_e4m3(float a, float b, float c, float d) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// Ties go to even, and NaN to 0.
LATHE_INLINE int round_to_int(float value) { return __float2int_rn(value); }

// The compiler is told not to fuse on its own, so that the source alone decides a result's bits.
LATHE_INLINE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
LATHE_INLINE double fma(double a, double b, double c) { return __fma_rn(a, b, c); }

LATHE_INLINE float size(float value) { return ::fabsf(value); }

// A NaN stays one.
LATHE_INLINE float clamp_size(float value, float most) {
#if LATHE_ARCH >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(most));
#else
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(value) : "f"(most), "f"(-most));
#endif
  return value;
}

// These pass over a NaN.
LATHE_INLINE float min(float a, float b) { return ::fminf(a, b); }
LATHE_INLINE float max(float a, float b) { return ::fmaxf(a, b); }
LATHE_INLINE float max_size(float a, float b) { return ::fmaxf(::fabsf(a), ::fabsf(b)); }

// The same for each half of two pairs of fp16 or bf16, but with any sign.
template <DType T>
LATHE_INLINE u32 max_size_pairs(u32 a, u32 b) {
#if LATHE_ARCH >= 860
#define LATHE_MAX_SIZE(type) "max.xorsign.abs." type " %0, %0, %1;"
#else
#define LATHE_MAX_SIZE(type) \
  "{ .reg .b32 x, y; abs." type " x, %0; abs." type " y, %1; max." type " %0, x, y; }"
#endif
  if constexpr (T == DType::f16) {
    asm(LATHE_MAX_SIZE("f16x2") : "+r"(a) : "r"(b));
  } else {
    asm(LATHE_MAX_SIZE("bf16x2") : "+r"(a) : "r"(b));
  }
  return a;
}

// Each half of two pairs of fp16.
LATHE_INLINE u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

LATHE_INLINE u32 multiply_bf16_pairs(u32 a, u32 b) {
  // sm_80 has only the fused form. Adding -0 keeps a zero's sign.
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000U));
  return a;
}

LATHE_INLINE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

LATHE_INLINE float rsqrt(float value) { return ::rsqrtf(value); }
LATHE_INLINE double rsqrt(double value) { return ::rsqrt(value); }
LATHE_INLINE double exp(double value) { return ::exp(value); }
LATHE_INLINE float log(float value) { return ::logf(value); }
LATHE_INLINE float pow(float base, float exponent) { return ::powf(base, exponent); }
LATHE_INLINE float log1p(float value) { return ::log1pf(value); }
LATHE_INLINE double reciprocal(double value) { return 1.0 / value; }

// These flush subnormal numbers to zero, which halves the cost of a sigmoid.
LATHE_INLINE float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

LATHE_INLINE float exp(float value) { return exp2(value * 1.442695041F); }

LATHE_INLINE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace lathe::ptx
