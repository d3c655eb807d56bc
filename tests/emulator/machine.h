// What a kernel compiled for the CPU calls in place of the GPU. It includes no standard header, so
// that kernels compile quickly.
#pragma once

#include "common/types.h"

namespace lathe::emulator {

// Every call is about the running thread. One that breaks a rule ends the launch and never returns.
class Machine {
 public:
  virtual u32 thread_index() = 0;
  virtual u32 block_index() = 0;
  virtual u32 block_count() = 0;
  virtual char* shared_memory() = 0;
  virtual void wait_for_prior_grid() = 0;
  virtual void check_access(const void* address, u32 bytes, u32 alignment, const char* what) = 0;
  // Returns whether the thread has waited for the prior grid.
  virtual bool check_peek(const void* address, u32 bytes) = 0;
  virtual void check_prefetch(const void* address, u32 bytes) = 0;
  virtual void copy_async(void* shared, const void* global, u32 bytes, bool wanted) = 0;
  virtual void commit_copies() = 0;
  virtual void wait_for_copies(u32 pending) = 0;
  // Returns what each of the warp's lanes offered.
  virtual const u64* exchange(u64 offer) = 0;
  virtual void load_quarters(u32* tile, const char* row, bool transposed) = 0;
  virtual void store_quarters(char* row, const u32* tile, bool transposed) = 0;
  // f32 stands for tf32.
  virtual void multiply_add(float* sum, const u32* a, u32 left, u32 right, DType type) = 0;
  // `a_address` counts where `a` is null.
  virtual void start_product(float* sums, const u32* a, u32 a_address, u32 b_address,
                             bool transposed, bool by_words, bool adds, DType type) = 0;
  virtual void commit_products() = 0;
  virtual void wait_for_products(u32 pending) = 0;
  virtual void sync_block() = 0;
  // Returns whether any of the threads voted yes.
  virtual bool sync_on(u32 barrier, u32 threads, bool vote) = 0;
  virtual void cluster_arrive() = 0;
  virtual void cluster_wait() = 0;
  virtual void init_barrier(u64* barrier, u32 arrivals) = 0;
  // Returns the phase that the thread arrives in.
  virtual u32 expect_bytes(u64* barrier, u32 bytes) = 0;
  virtual void wait_for_phase(u64* barrier, u32 parity, bool acquires_cluster) = 0;
  virtual void send_to_block(u32 rank, void* slot, Word bits, u32 bytes, u64* barrier) = 0;
  virtual void load_box(char* shared, const TensorMap& map, Corner corner, u64* barrier) = 0;
  virtual void load_bytes(char* shared, const Word* global, u32 bytes, u64* barrier) = 0;
  virtual void store_box(const char* shared, const TensorMap& map, Corner corner) = 0;
  virtual void wait_for_stored_boxes() = 0;
  virtual void wait_for_landed_boxes() = 0;

 protected:
  ~Machine() = default;
};

// What the emulated compiler adds to each kernel, under the name kEntryName.
struct Entry {
  static constexpr u32 kMaxParameters = 16;

  void (*run)(Machine* machine, const void* const* arguments);
  u32 parameter_count;
  u32 parameter_bytes[kMaxParameters];
  const char* name;
};

constexpr const char* kEntryName = "lathe_emulated_entry";

}  // namespace lathe::emulator
