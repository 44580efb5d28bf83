// Lets a rank finish its save after Open MPI's mpirun has exited.
//
// After SIGINT, SIGTERM or SIGHUP, mpirun sends SIGTERM to each rank's process group, sends SIGKILL one second
// later, and exits. So the process that it starts is only a proxy, and the rank is that proxy's child. On a
// stop signal the rank leaves the process group, and SIGKILL reaches the proxy alone. The rank retains its
// threads, its device and its connections to the other ranks, so the save is an ordinary one.
#pragma once

#include <csignal>

namespace cairn::apps {

/// Whether Open MPI's mpirun started this process.
bool is_launched_by_open_mpi();

/// Forks, and returns only in the child, which receives `proxy_exit_signal` if the parent terminates. The
/// parent forwards `stop_signals` to the child, and terminates as the child does. Call it before any thread is
/// created, with all those signals blocked.
void fork_launcher_proxy(const sigset_t& stop_signals, int proxy_exit_signal);

/// A collective that prepares the ranks to run without mpirun once they have received a stop signal.
void prepare_for_launcher_exit();

/// Does the job of an mpirun that has exited: terminates this process if another rank does not respond for 5
/// seconds. Returns at once if there is no other rank.
void monitor_other_ranks();

}  // namespace cairn::apps
