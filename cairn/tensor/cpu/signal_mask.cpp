#include "cairn/tensor/cpu/signal_mask.h"

#include <omp.h>
#include <pthread.h>

#include <initializer_list>
#include <utility>

namespace cairn::cpu {
namespace {

void block_asynchronous_signals(sigset_t* previous_mask) {
  sigset_t mask;
  sigfillset(&mask);
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS}) sigdelset(&mask, number);
  pthread_sigmask(SIG_BLOCK, &mask, previous_mask);
}

}  // namespace

BlockedSignals::BlockedSignals() { block_asynchronous_signals(&previous_mask_); }
BlockedSignals::~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous_mask_, nullptr); }

void block_signals_in_workers() {
  if (omp_get_max_threads() == 1) return;
#pragma omp parallel
  {
    static thread_local bool is_blocked = false;
    if (omp_get_thread_num() != 0 && !std::exchange(is_blocked, true)) block_asynchronous_signals(nullptr);
  }
}

}  // namespace cairn::cpu
