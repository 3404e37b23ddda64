// The processes of a job, and running a function as every rank of a mesh.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/comm/communicator.h"
#include "harness/core/launcher.h"

namespace gradparity::comm {

GRADPARITY_ENUM(Backend, threads, mpi, nccl);

struct RankState {
  std::optional<Collective> last, pending;
  bool finished = false;
};

// Why a run ended early.
struct Failure {
  enum class Kind : std::uint8_t {
    mismatch,  // proven: ranks disagree on a collective, or wait for one that another has passed by
    error,     // a rank threw
    timeout,   // a rank is frozen, or too slow; nothing is proven
  };
  Kind kind = Kind::error;
  std::vector<int> culprits;     // the odd, failed or silent ranks
  std::string message;           // names them
  std::vector<RankState> ranks;  // by rank, as far as known
};

struct WorldOptions {
  Backend backend = Backend::threads;
  // How long ranks may wait while no rank makes a call, and how long a process may fail to respond.
  std::chrono::duration<double> timeout{60};
  // Called from any thread of one process, the leader if it is alive, when a rank cannot be made to return. It should
  // save what there is, and gives the code with which the whole job then ends. A frozen leader that is woken to be
  // killed calls it too.
  std::function<int(const Failure&)> on_fatal;
  std::size_t chunk_bytes = std::size_t{4} << 20U;  // the most in one MPI message, whose count is an int
  // For the mpi back end: in place of MPI's own collectives, use ones that add in rank order, as threads do.
  bool ordered_sums = false;
};

class World {
 public:
  // Throws Unavailable if the back end cannot run here.
  static std::unique_ptr<World> open(const WorldOptions& options);
  virtual ~World() = default;

  virtual int process() const = 0;        // 0 is the leader, which prints
  virtual int processes() const = 0;      // 1 for threads
  virtual int local_process() const = 0;  // among those on this node: it picks the GPU
  virtual int local_processes() const = 0;

  // Every process calls these, in the same order. If one does not, they throw Unavailable on the others.

  // Runs `body` once per rank: on a thread each, or in the first mesh.size() processes while the others idle.
  // Every process gets the same answer. After a failure the world can run again.
  virtual std::optional<Failure> run(const Mesh& mesh, const std::function<void(Communicator&)>& body) = 0;

  // Gives the leader's bytes to every process. Waiting for a busy leader costs no processor time, and has no limit.
  virtual void share(std::string& bytes) = 0;

  // Gives the leader every process's bytes, by process; the others get nothing.
  virtual std::vector<std::string> collect(std::string bytes) = 0;
};

// The last call of `main`, on every path, once all is printed. A launcher kills the job when one process fails, so this
// waits for all of them, and gives the code for all to exit with: the leader's, or if that is 0 the highest. Processes
// that still expected this one are told `why` it left. Without a launcher it gives `code`.
int finish_job(int code, const std::string& why = "");

// The back ends in this build, each with its library's version.
std::vector<std::string> describe_backends();

// Every rank is a thread of this process, or else a process: under mpi, or under nccl, where only the data moves
// otherwise.
std::unique_ptr<World> open_threads(const WorldOptions& options);
std::unique_ptr<World> open_processes(const WorldOptions& options);

inline std::unique_ptr<World> World::open(const WorldOptions& options) {
  return options.backend == Backend::threads ? open_threads(options) : open_processes(options);
}

}  // namespace gradparity::comm
