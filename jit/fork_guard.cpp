#include "jit/fork_guard.h"

#include <pthread.h>

namespace lathe::jit {
namespace {

// A fork goes before later compiles, or a busy warm-up would starve it.
constexpr pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t lock = kUnlocked;
pthread_once_t registered = PTHREAD_ONCE_INIT;

void register_handlers() {
  // The child's thread has another id, so it starts afresh instead of unlocking.
  pthread_atfork([] { pthread_rwlock_wrlock(&lock); }, [] { pthread_rwlock_unlock(&lock); },
                 [] { lock = kUnlocked; });
}

}  // namespace

ForkGuard::ForkGuard() {
  pthread_once(&registered, register_handlers);
  pthread_rwlock_rdlock(&lock);
}

ForkGuard::~ForkGuard() { pthread_rwlock_unlock(&lock); }

}  // namespace lathe::jit
