#include "tests/emulator/grid.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <utility>

#include "base/error.h"
#include "tests/emulator/scheduler.h"
#include "tests/emulator/tensor_cores.h"
#include "tests/emulator/tensor_map.h"

namespace lathe::emulator {
namespace {

// A place where a fixed number of threads meet, round after round.
struct Meeting {
  u32 arrived = 0;
  u32 round = 0;

  // Returns the round joined.
  u32 arrive(u32 expected) {
    if (++arrived < expected) return round;
    arrived = 0;
    return round++;
  }
};

struct Copy {
  void* destination;
  const void* source;
  u32 bytes;
  u32 group;
};

struct Thread {
  bool waited_for_prior_grid = false;
  u32 committed_groups = 0;
  std::vector<Copy> copies;
  std::vector<Copy> stored_words;
  std::vector<std::pair<Word*, Word>> landing_words;  // they have left shared memory
  Products products;
  u32 product_waits = 0;
  u32 cluster_round = 0;
  bool in_cluster_barrier = false;
};

struct Warp {
  Meeting meeting;
  std::array<std::array<u64, kWarpSize>, 2> offers{};
  std::array<WarpOperands, 2> operands{};
  std::array<TileProduct, 2> products{};
};

struct Message {
  char* slot;
  Word bits;
  u32 bytes;
};

// An mbarrier. Its messages land together, when the phase ends.
struct Barrier {
  u32 arrivals;  // in each phase
  u32 arrived = 0;
  u32 phase = 0;
  i64 missing_bytes = 0;
  std::vector<Message> messages{};
  bool hears_from_cluster = false;

  void settle() {
    if (arrived < arrivals || missing_bytes != 0) return;
    for (const Message& message : messages) std::memcpy(message.slot, &message.bits, message.bytes);
    messages.clear();
    arrived = 0;
    ++phase;
  }
};

struct Block {
  Meeting meeting;
  std::array<Meeting, 16> numbered;
  std::array<std::array<bool, 2>, 16> votes{};  // at each of those, in its last two rounds
  std::map<std::ptrdiff_t, Barrier> barriers;   // by their offset in shared memory
  std::map<u32, u32> product_waits;             // by warp group, from its first thread to end
  u32 finished_threads = 0;
};

class Cluster final : public Machine {
 public:
  Cluster(const Grid& grid, const Memory& memory) : grid_(grid), memory_(memory) {
    for (u32 rank = 0; rank < grid.cluster; ++rank) shared_.emplace_back(grid.shared_bytes);
  }

  std::string run(u32 first_block, bool reverse) {
    const u32 count = grid_.cluster * grid_.threads;
    first_block_ = first_block;
    threads_.assign(count, {});
    warps_.assign(ceil_div<u32>(count, kWarpSize), {});
    blocks_.assign(grid_.cluster, {});
    meeting_ = {};
    for (const GuardedBuffer& buffer : shared_) buffer.poison();
    const Scheduler::Fault fault = scheduler_.run(count, reverse, [this] {
      std::array<const void*, Entry::kMaxParameters> arguments{};
      for (std::size_t i = 0; i < grid_.arguments.size(); ++i)
        arguments.at(i) = grid_.arguments[i].data();
      grid_.entry->run(this, arguments.data());
      finish_thread();
    });
    for (Thread& sender : threads_) land_words(sender);
    if (fault.reason.empty()) return "";
    return concat(grid_.entry->name, ", block ", first_block + fault.thread / grid_.threads,
                  ", thread ", fault.thread % grid_.threads, ": ", fault.reason);
  }

  u32 thread_index() override { return scheduler_.running() % grid_.threads; }
  u32 block_index() override { return first_block_ + rank(); }
  u32 block_count() override { return grid_.blocks; }
  char* shared_memory() override { return shared_[rank()].data(); }
  void wait_for_prior_grid() override { thread().waited_for_prior_grid = true; }

  void check_access(const void* address, u32 bytes, u32 alignment, const char* what) override {
    check_range(address, bytes, alignment, what);
    if (grid_.dependent && !thread().waited_for_prior_grid) {
      scheduler_.fail(concat(what, " before wait_for_prior_grid"));
    }
  }

  bool check_peek(const void* address, u32 bytes) override {
    check_range(address, bytes, bytes, "peek");
    return thread().waited_for_prior_grid;
  }

  void check_prefetch(const void* address, u32 bytes) override {
    const bool is_line = bytes == 1;  // which any of its bytes names
    if (!is_line && bytes % kWordBytes != 0) scheduler_.fail("prefetch of a part of a word");
    check_range(address, bytes, is_line ? 1 : kWordBytes, "prefetch");
  }

  // The destination is undefined from now until the wait.
  void copy_async(void* shared, const void* global, u32 bytes, bool wanted) override {
    static constexpr Word kZeros{};
    shared_offset(shared, bytes);
    if (wanted) check_access(global, bytes, bytes, "async copy");
    std::memset(shared, 0xff, bytes);
    thread().copies.push_back(
        {shared, wanted ? global : &kZeros, bytes, thread().committed_groups});
  }

  void commit_copies() override { ++thread().committed_groups; }

  void wait_for_copies(u32 pending) override {
    std::erase_if(thread().copies, [&](const Copy& copy) {
      if (copy.group + pending >= thread().committed_groups) return false;
      std::memcpy(copy.destination, copy.source, copy.bytes);
      return true;
    });
  }

  const u64* exchange(u64 offer) override {
    Warp& warp = warps_[scheduler_.running() / kWarpSize];
    std::array<u64, kWarpSize>& offers = warp.offers[warp.meeting.round % 2];
    offers[scheduler_.running() % kWarpSize] = offer;
    meet(warp.meeting, kWarpSize, "a shuffle or vote");
    return offers.data();
  }

  void load_quarters(u32* tile, const char* row, bool transposed) override {
    const u64* rows = exchange(shared_offset(row, kWordBytes));
    emulator::load_quarters(tile, shared_memory(), rows, lane(), transposed);
    // No lane may go on to overwrite what another has yet to read.
    exchange(0);
  }

  void store_quarters(char* row, const u32* tile, bool transposed) override {
    const u64* rows = exchange(shared_offset(row, kWordBytes));
    emulator::store_quarters(tile, shared_memory(), rows, lane(), transposed);
  }

  void multiply_add(float* sum, const u32* a, u32 left, u32 right, DType type) override {
    Warp& warp = warps_[scheduler_.running() / kWarpSize];
    TileProduct& product = warp.products[warp.meeting.round % 2];
    const bool is_last = warp.meeting.arrived == kWarpSize - 1;  // and so goes on first
    const WarpOperands& operands = gather({a[0], a[1], a[2], a[3], left, right});
    if (type == DType::f32) return multiply_add_tf32(sum, operands, lane());
    if (is_last) product.take(operands, type);
    product.add_to(sum, lane());
  }

  void start_product(float* sums, const u32* a, u32 a_address, u32 b_address, bool transposed,
                     bool by_words, bool adds, DType type) override {
    const auto operand = [&](u32 address, bool is_by_words = false) {
      return Operand{shared_memory(), grid_.shared_bytes, address * kWordBytes, type, is_by_words};
    };
    const Rows rows = a == nullptr ? operand(a_address).rows_of(thread_index())
                                   : rows_of(gather({a[0], a[1], a[2], a[3]}), lane(), type);
    thread().products.start(sums, rows, operand(b_address, by_words), transposed, adds);
  }

  void commit_products() override { thread().products.commit(); }

  void wait_for_products(u32 pending) override {
    thread().products.wait(pending, lane());
    ++thread().product_waits;
    exchange(0);
  }

  bool sync_on(u32 barrier, u32 threads, bool vote) override {
    if (barrier < 1 || barrier > 15 || threads % kWarpSize != 0) scheduler_.fail("no such barrier");
    Meeting& meeting = blocks_[rank()].numbered[barrier];
    bool& any = blocks_[rank()].votes[barrier][meeting.round % 2];
    any = vote || (any && meeting.arrived > 0);
    meet(meeting, threads, "sync_on");
    return any;
  }

  void sync_block() override { meet(blocks_[rank()].meeting, grid_.threads, "sync_block"); }

  void cluster_arrive() override {
    if (std::exchange(thread().in_cluster_barrier, true)) scheduler_.fail("cluster_arrive twice");
    thread().cluster_round = meeting_.arrive(threads_.size());
  }

  void cluster_wait() override {
    if (!std::exchange(thread().in_cluster_barrier, false)) {
      scheduler_.fail("cluster_wait without cluster_arrive");
    }
    scheduler_.wait_while(meeting_.round, thread().cluster_round, "cluster_wait");
  }

  void init_barrier(u64* barrier, u32 arrivals) override {
    blocks_[rank()].barriers[shared_offset(barrier, sizeof(u64))] = {arrivals};
  }

  u32 expect_bytes(u64* address, u32 bytes) override {
    Barrier& barrier = barrier_at(rank(), address);
    if (++barrier.arrived > barrier.arrivals) scheduler_.fail("too many arrivals in one phase");
    barrier.missing_bytes += bytes;
    const u32 phase = barrier.phase;
    barrier.settle();
    return phase;
  }

  void wait_for_phase(u64* address, u32 parity, bool acquires_cluster) override {
    const Barrier& barrier = barrier_at(rank(), address);
    // A loop, since a thread that sleeps through two phases sees neither end.
    while (barrier.phase % 2 == parity)
      scheduler_.wait_while(barrier.phase, barrier.phase, "wait_for_phase");
    if (barrier.hears_from_cluster && !acquires_cluster)
      scheduler_.fail("another block's message needs wait_for_messages");
  }

  void send_to_block(u32 target, void* slot, Word bits, u32 bytes, u64* address) override {
    if (target >= grid_.cluster) scheduler_.fail("send to a block outside the cluster");
    if (blocks_[target].finished_threads == grid_.threads)
      scheduler_.fail("send to a finished block");
    Barrier& barrier = barrier_at(target, address);
    barrier.messages.push_back({shared_[target].data() + shared_offset(slot, bytes), bits, bytes});
    barrier.hears_from_cluster = true;
    barrier.missing_bytes -= bytes;
    barrier.settle();
  }

  // The panel is undefined until the phase ends.
  void load_box(char* shared, const TensorMap& map, Corner corner, u64* address) override {
    Barrier& barrier = barrier_at(rank(), address);
    for_each_word(shared, map, corner, [&](u32 offset, const Word* global) {
      start_load(shared + offset, global == nullptr ? Word{} : *global, barrier);
    });
    barrier.settle();
  }

  void load_bytes(char* shared, const Word* global, u32 bytes, u64* address) override {
    Barrier& barrier = barrier_at(rank(), address);
    for (u32 offset = 0; offset < bytes; offset += kWordBytes, ++global) {
      shared_offset(shared + offset, kWordBytes);
      check_access(global, kWordBytes, kWordBytes, "bulk copy");
      start_load(shared + offset, *global, barrier);
    }
    barrier.settle();
  }

  // The panel is read only at the wait, and the tensor is written as late as it may be.
  void store_box(const char* shared, const TensorMap& map, Corner corner) override {
    for_each_word(shared, map, corner, [&](u32 offset, Word* global) {
      if (global != nullptr)
        thread().stored_words.push_back({global, shared + offset, kWordBytes, 0});
    });
  }

  void wait_for_stored_boxes() override {
    for (const Copy& copy : std::exchange(thread().stored_words, {}))
      thread().landing_words.emplace_back(static_cast<Word*>(copy.destination),
                                          *static_cast<const Word*>(copy.source));
  }

  void wait_for_landed_boxes() override {
    wait_for_stored_boxes();
    land_words(thread());
  }

 private:
  template <class Visit>
  void for_each_word(const char* panel, const TensorMap& map, Corner corner, const Visit& visit) {
    constexpr u32 kSwizzleBytes = 1024;  // which is all that a box must be aligned to
    for (u32 i = 0; i < MappedTensor::kRows * MappedTensor::kRowWords * kWordBytes;
         i += kSwizzleBytes)
      shared_offset(panel + i, kSwizzleBytes);
    MappedTensor::in(map).for_each_word(corner, [&](u32 offset, char* global) {
      if (global != nullptr) check_access(global, kWordBytes, kWordBytes, "copy of a box");
      visit(offset, reinterpret_cast<Word*>(global));
    });
  }

  static void start_load(char* shared, const Word& word, Barrier& barrier) {
    std::memset(shared, 0xff, kWordBytes);
    barrier.messages.push_back({shared, word, kWordBytes});
    barrier.missing_bytes -= kWordBytes;
  }

  static void land_words(Thread& sender) {
    for (const auto& [destination, word] : std::exchange(sender.landing_words, {}))
      *destination = word;
  }

  u32 rank() const { return scheduler_.running() / grid_.threads; }
  Thread& thread() { return threads_[scheduler_.running()]; }

  u32 lane() const { return scheduler_.running() % kWarpSize; }

  const WarpOperands& gather(const WarpOperands::value_type& own) {
    Warp& warp = warps_[scheduler_.running() / kWarpSize];
    WarpOperands& operands = warp.operands[warp.meeting.round % 2];
    operands[lane()] = own;
    meet(warp.meeting, kWarpSize, "a matrix product");
    return operands;
  }

  void meet(Meeting& meeting, u32 expected, const char* what) {
    scheduler_.wait_while(meeting.round, meeting.arrive(expected), what);
  }

  void check_range(const void* address, u32 bytes, u32 alignment, const char* what) {
    if (reinterpret_cast<std::uintptr_t>(address) % alignment != 0) {
      scheduler_.fail(concat("misaligned ", what, " of ", bytes, " bytes at ", address));
    }
    const int device = memory_.device_of(address, bytes);
    if (device != grid_.device) {
      scheduler_.fail(
          concat(what, " of ", bytes, " bytes at ", address,
                 device == Memory::kNoDevice ? " is out of bounds" : " is on another GPU"));
    }
  }

  std::ptrdiff_t shared_offset(const void* address, u32 bytes) {
    const std::ptrdiff_t offset = static_cast<const char*>(address) - shared_memory();
    if (offset < 0 || offset + bytes > grid_.shared_bytes || offset % bytes != 0) {
      scheduler_.fail(concat("shared memory offset ", offset, " is misaligned or out of bounds"));
    }
    return offset;
  }

  Barrier& barrier_at(u32 block, const u64* address) {
    const auto found = blocks_[block].barriers.find(shared_offset(address, sizeof(u64)));
    if (found == blocks_[block].barriers.end()) scheduler_.fail("use of a barrier before its init");
    return found->second;
  }

  void finish_thread() {
    if (!thread().copies.empty() || !thread().stored_words.empty())
      scheduler_.fail("exit with async copies in flight");
    if (thread().products.in_flight()) scheduler_.fail("exit with products in flight");
    Block& block = blocks_[rank()];
    const u32 waits = thread().product_waits;
    if (block.product_waits.emplace(thread_index() / (4 * kWarpSize), waits).first->second != waits)
      scheduler_.fail("a group's warps did not all wait for its products together");
    if (++block.finished_threads < grid_.threads) return;
    for (const auto& [offset, barrier] : block.barriers) {
      if (!barrier.messages.empty()) scheduler_.fail("exit with messages in flight");
    }
  }

  const Grid& grid_;
  const Memory& memory_;
  Scheduler scheduler_;
  std::deque<GuardedBuffer> shared_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<Block> blocks_;
  Meeting meeting_;
  u32 first_block_ = 0;
};

}  // namespace

std::string run_grid(const Grid& grid, const Memory& memory, bool reverse) {
  Cluster cluster(grid, memory);
  for (u32 done = 0; done < grid.blocks; done += grid.cluster) {
    std::string fault = cluster.run(reverse ? grid.blocks - grid.cluster - done : done, reverse);
    if (!fault.empty()) return fault;
  }
  return "";
}

}  // namespace lathe::emulator
