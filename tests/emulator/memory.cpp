#include "tests/emulator/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

#include "common/types.h"

namespace lathe::emulator {

GuardedBuffer::GuardedBuffer(std::size_t bytes) : bytes_(round_up<std::size_t>(bytes, kWordBytes)) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t usable = round_up(bytes_, page);
  mapped_bytes_ = usable + 2 * page;
  void* mapping = ::mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  mapping_ = static_cast<char*>(mapping);
  ::mprotect(mapping_ + page, usable, PROT_READ | PROT_WRITE);
  data_ = mapping_ + page + usable - bytes_;
  poison();
}

GuardedBuffer::~GuardedBuffer() { ::munmap(mapping_, mapped_bytes_); }

void GuardedBuffer::poison() const { std::memset(data_, 0xff, bytes_); }

char* Memory::allocate(std::size_t bytes, int device) {
  auto buffer = std::make_unique<GuardedBuffer>(bytes);
  char* start = buffer->data();
  adopt(start, bytes, device);
  allocations_[start].buffer = std::move(buffer);
  return start;
}

void Memory::adopt(char* start, std::size_t bytes, int device) {
  // Nobody says when adopted memory is freed, so a later owner of its addresses replaces it.
  allocations_.erase(allocations_.lower_bound(start), allocations_.lower_bound(start + bytes));
  allocations_[start] = {bytes, device, nullptr};
}

bool Memory::release(const void* start) {
  return allocations_.erase(static_cast<const char*>(start)) == 1;
}

int Memory::device_of(const void* address, std::size_t bytes) const {
  const auto* start = static_cast<const char*>(address);
  auto found = allocations_.upper_bound(start);
  if (found == allocations_.begin()) return kNoDevice;
  --found;
  return start + bytes <= found->first + found->second.bytes ? found->second.device : kNoDevice;
}

}  // namespace lathe::emulator
