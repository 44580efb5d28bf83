// Keeps OpenMP from spinning while other processes compete for the CPUs.
//
// An OpenMP thread spins for milliseconds at a barrier. That is fastest on an idle machine, but when the thread
// that it waits for has been preempted, every barrier costs a time slice. The wait policy is fixed when the
// runtime loads, so a library cannot set it. However, libgomp and libomp both stop spinning while they manage
// more threads than there are CPUs. So on contention a second team is started, which only sleeps. The size of
// the working team stays the same, and so do all results.
#pragma once

namespace cairn::cpu {

/// Call it before a parallel region. Periodically it measures how long this thread's team has waited
/// for a CPU, and suspends spinning for a while if that is significant. It does nothing if the environment sets
/// a wait policy.
void adapt_to_contention();

}  // namespace cairn::cpu
