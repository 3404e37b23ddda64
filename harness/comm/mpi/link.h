// Messages between the job's processes, and waiting for them asleep.
#pragma once

#include <array>
#include <chrono>
#include <list>
#include <map>
#include <mpi.h>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <semaphore.h>
#include <span>
#include <vector>

#include "harness/comm/world.h"

namespace gradparity::comm::mpi {

// MPI ends a process that it cannot start, mostly with exit 1, which is our code for a divergence. While a guard lives,
// such an end goes through `on_fatal`, which gives the code. `options` must outlive it.
class StartGuard {
 public:
  explicit StartGuard(const WorldOptions& options);
  StartGuard(const StartGuard&) = delete;
  StartGuard& operator=(const StartGuard&) = delete;
  ~StartGuard();
};

// Initialises MPI for several threads, or ends the process.
void start();

// Each process has two threads that talk: the one that works, and the one that watches.
enum class Listener : std::uint8_t { worker, watcher };

// Each channel has one listener. Messages from one sender on one channel keep their order.
enum class Channel : std::uint8_t {
  data,
  meeting,
  ruling,  // from the referee to a rank
  appeal,  // from a rank to the referee; this and the next are the watcher's
  liveness,
};

struct Message {
  int from = 0;
  nlohmann::json body;
};

struct Transfer {
  int peer = 0;
  std::byte* data = nullptr;
  std::size_t bytes = 0;
};

// MPI's blocking calls spin, which starves the other ranks where they outnumber the cores, and cannot be given up. So
// every call here is non-blocking. Between polls a thread sleeps on a semaphore that senders on its node post; senders
// on other nodes are noticed by polling, at intervals that grow with the wait.
class Link {
 public:
  Link();  // starts MPI, unless the program has; every process calls it
  void close();

  int process() const { return process_; }
  int processes() const { return static_cast<int>(semaphores_.size()); }
  int local_process() const { return local_process_; }
  int local_processes() const { return local_processes_; }

  // Neither blocks.
  void send(int to, Channel channel, const nlohmann::json& body);
  std::optional<Message> poll(Channel channel);

  Message receive(Channel channel);

  // Moves buffers of any size, at most `chunk` bytes to a message. The peers must make the matching calls.
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, std::size_t chunk);

  // For MPI's own collectives, on the working thread. All of a group ask for its communicator together. The first time,
  // that is the one call here that blocks, as MPI has no other that leaves out the rest of the job.
  MPI_Comm communicator_of(const std::vector<int>& group);
  void finish(MPI_Request& request, std::span<const int> group);

  // Sleeps until it is woken, or for a small part of the time that has passed `since`.
  using Time = std::chrono::steady_clock::time_point;
  void sleep(Listener listener, Time since);
  void wake(int process, Listener listener);

 private:
  struct Parcel {
    MPI_Request request = MPI_REQUEST_NULL;
    int peer = 0;
    std::vector<std::uint8_t> bytes;
  };

  void meet_neighbours();
  void finish(MPI_Request& request);
  bool flush();

  MPI_Comm comm_ = MPI_COMM_NULL;
  bool started_mpi_ = false;
  int process_ = 0, local_process_ = 0, local_processes_ = 0;
  std::vector<std::array<sem_t*, 2>> semaphores_;  // by process and listener; null where out of reach
  std::array<std::optional<Parcel>, 5> incoming_;  // by channel
  std::mutex outgoing_mutex_;
  std::list<Parcel> outgoing_;
  std::map<std::vector<int>, MPI_Comm> groups_;
};

}  // namespace gradparity::comm::mpi
