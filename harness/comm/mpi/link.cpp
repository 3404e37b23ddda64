#include "harness/comm/mpi/link.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <fcntl.h>
#include <random>
#include <thread>
#include <unistd.h>

#include "harness/core/error.h"

namespace gradparity::comm::mpi {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

void choose_defaults() {
  const char *all = std::getenv("OMPI_COMM_WORLD_SIZE"), *here = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  const bool one_node = !launcher_rank() || (all != nullptr && here != nullptr && std::string_view(all) == here);
  const bool chosen = std::ranges::any_of(std::array{"OMPI_MCA_pml", "OMPI_MCA_btl", "OMPI_MCA_mtl"},
                                          [](const char* name) { return std::getenv(name) != nullptr; });
  if (one_node && !chosen) {
    setenv("OMPI_MCA_pml", "ob1", 0);
#if defined(OMPI_MAJOR_VERSION) && OMPI_MAJOR_VERSION < 5
    setenv("OMPI_MCA_btl", "self,vader", 0);
#else
    setenv("OMPI_MCA_btl", "self,sm", 0);
#endif
  }
  // We sleep between polls. A yield inside each poll would give away a whole time slice on top.
  setenv("OMPI_MCA_mpi_yield_when_idle", "0", 0);
}

// Open MPI makes progress only after a test has failed, so what has just arrived shows in the second one.
template <class Test>
bool twice(Test test) {
  int done = 0;
  for (int round = 0; round < 2 && done == 0; ++round) test(&done);
  return done != 0;
}

bool completed(MPI_Request& request) {
  return twice([&](int* done) { MPI_Test(&request, done, MPI_STATUS_IGNORE); });
}

}  // namespace

Link::Link() {
  int started = 0, threading = 0, size = 0;
  MPI_Initialized(&started);
  started_mpi_ = started == 0;
  if (started_mpi_) {
    choose_defaults();
    start();
  }
  MPI_Query_thread(&threading);
  if (threading < MPI_THREAD_MULTIPLE) {
    throw Unavailable("MPI runs without MPI_THREAD_MULTIPLE here. Use a build that has it, or --backend threads");
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &process_);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  semaphores_.resize(size);
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Comm_idup(MPI_COMM_WORLD, &comm_, &request);
  finish(request);
  MPI_Comm_set_errhandler(comm_, MPI_ERRORS_ARE_FATAL);
  meet_neighbours();
}

void Link::meet_neighbours() {
  struct Identity {
    std::array<char, MPI_MAX_PROCESSOR_NAME> node{};
    std::uint64_t token = 0;
    std::size_t host_id = 0;
    std::string semaphore(int listener) const { return fmt::format("/gradparity-{:x}-{}", token, listener); }
  } own;
  int length = 0;
  MPI_Get_processor_name(own.node.data(), &length);
  // NCCL takes processes with different ids for different nodes, and only then lets them share a GPU.
  if (const char* id = std::getenv("NCCL_HOSTID")) own.host_id = std::hash<std::string_view>()(id);
  own.token = std::uint64_t{std::random_device()()} << 32U | static_cast<unsigned>(getpid());
  // Without a semaphore, as where /dev/shm is missing, polling still gets there.
  const auto opened = [](sem_t* semaphore) { return semaphore == SEM_FAILED ? nullptr : semaphore; };
  for (const int l : {0, 1})
    semaphores_[process_][l] = opened(sem_open(own.semaphore(l).c_str(), O_CREAT | O_EXCL, 0600, 0));

  std::vector<Identity> identities(semaphores_.size());
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallgather(&own, sizeof own, MPI_BYTE, identities.data(), sizeof own, MPI_BYTE, comm_, &request);
  finish(request);
  for (int p = 0; p < processes(); ++p) {
    if (identities[p].node != own.node) continue;
    if (p == process_) local_process_ = local_processes_;
    if (identities[p].host_id == own.host_id) ++local_processes_;
    if (p == process_) continue;
    for (const int l : {0, 1}) semaphores_[p][l] = opened(sem_open(identities[p].semaphore(l).c_str(), 0));
  }
  MPI_Ibarrier(comm_, &request);
  finish(request);
  for (const int l : {0, 1}) sem_unlink(own.semaphore(l).c_str());
}

void Link::close() {
  // Heartbeats that nobody will receive may never complete, so this wait is short.
  for (const Time start = Clock::now(); !flush() && Clock::now() - start < 1s;) sleep(Listener::worker, start);
  if (started_mpi_) MPI_Finalize();
}

void Link::finish(MPI_Request& request) {
  for (const Time start = Clock::now(); !completed(request);) sleep(Listener::worker, start);
}

MPI_Comm Link::communicator_of(const std::vector<int>& group) {
  const auto [found, fresh] = groups_.try_emplace(group, MPI_COMM_NULL);
  if (!fresh) return found->second;
  MPI_Group all = MPI_GROUP_NULL, members = MPI_GROUP_NULL;
  MPI_Comm_group(comm_, &all);
  MPI_Group_incl(all, static_cast<int>(group.size()), group.data(), &members);
  // Open MPI sends messages with this tag, so it is no channel's.
  MPI_Comm_create_group(comm_, members, static_cast<int>(incoming_.size()), &found->second);
  MPI_Group_free(&members);
  MPI_Group_free(&all);
  return found->second;
}

// MPI does not say whose turn it is, so the whole group is woken.
void Link::finish(MPI_Request& request, std::span<const int> group) {
  const auto wake_all = [&] {
    for (const int peer : group) {
      if (peer != process_) wake(peer, Listener::worker);
    }
  };
  for (const Time start = Clock::now(); !completed(request); sleep(Listener::worker, start)) wake_all();
  wake_all();
}

void Link::wake(int process, Listener listener) {
  if (sem_t* semaphore = semaphores_[process][static_cast<int>(listener)]) sem_post(semaphore);
}

void Link::sleep(Listener listener, Time since) {
  const Clock::duration shortest = local_processes_ == processes() ? 400us : 50us;
  const auto length = std::clamp<Clock::duration>((Clock::now() - since) / 8, shortest, 50ms);
  sem_t* semaphore = semaphores_[process_][static_cast<int>(listener)];
  if (semaphore == nullptr) return std::this_thread::sleep_for(length);
  const std::chrono::nanoseconds end = std::chrono::system_clock::now().time_since_epoch() + length;
  const timespec until{end / 1s, (end % 1s).count()};
  sem_timedwait(semaphore, &until);
  while (sem_trywait(semaphore) == 0) {
  }
}

bool Link::flush() {
  const std::lock_guard lock(outgoing_mutex_);
  outgoing_.remove_if([](Parcel& parcel) { return completed(parcel.request); });
  return outgoing_.empty();
}

void Link::send(int to, Channel channel, const nlohmann::json& body) {
  {
    const std::lock_guard lock(outgoing_mutex_);
    Parcel& parcel = outgoing_.emplace_back(Parcel{.bytes = nlohmann::json::to_cbor(body)});
    MPI_Isend(parcel.bytes.data(), static_cast<int>(parcel.bytes.size()), MPI_BYTE, to, static_cast<int>(channel),
              comm_, &parcel.request);
  }
  wake(to, channel >= Channel::appeal ? Listener::watcher : Listener::worker);
}

std::optional<Message> Link::poll(Channel channel) {
  flush();
  const int tag = static_cast<int>(channel);
  std::optional<Parcel>& parcel = incoming_.at(tag);
  if (!parcel) {
    MPI_Message found = MPI_MESSAGE_NULL;
    MPI_Status status;
    if (!twice([&](int* any) { MPI_Improbe(MPI_ANY_SOURCE, tag, comm_, any, &found, &status); })) return std::nullopt;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    parcel = Parcel{.peer = status.MPI_SOURCE, .bytes = std::vector<std::uint8_t>(bytes)};
    MPI_Imrecv(parcel->bytes.data(), bytes, MPI_BYTE, &found, &parcel->request);
  }
  if (!completed(parcel->request)) return std::nullopt;
  Message message{parcel->peer, nlohmann::json::from_cbor(parcel->bytes)};
  parcel.reset();
  return message;
}

Message Link::receive(Channel channel) {
  for (const Time start = Clock::now();; sleep(Listener::worker, start)) {
    if (auto message = poll(channel)) return std::move(*message);
  }
}

void Link::exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, std::size_t chunk) {
  chunk = std::clamp<std::size_t>(chunk, 1, INT_MAX);
  const int tag = static_cast<int>(Channel::data);
  std::vector<MPI_Request> requests(sends.size() + receives.size(), MPI_REQUEST_NULL);
  std::vector<std::size_t> posted(requests.size());
  // Each transfer keeps one message in flight. A peer is woken when there is one for it, or its own has been taken.
  for (Time moved = Clock::now();;) {
    bool busy = false;
    for (std::size_t t = 0; t < requests.size(); ++t) {
      const bool sending = t < sends.size();
      const Transfer& transfer = sending ? sends[t] : receives[t - sends.size()];
      while (requests[t] != MPI_REQUEST_NULL ? completed(requests[t]) : posted[t] < transfer.bytes) {
        const int bytes = static_cast<int>(std::min(chunk, transfer.bytes - posted[t]));
        std::byte* data = transfer.data + posted[t];
        if (bytes != 0 && sending) MPI_Isend(data, bytes, MPI_BYTE, transfer.peer, tag, comm_, &requests[t]);
        if (bytes != 0 && !sending) MPI_Irecv(data, bytes, MPI_BYTE, transfer.peer, tag, comm_, &requests[t]);
        posted[t] += bytes;
        wake(transfer.peer, Listener::worker);
        moved = Clock::now();
      }
      if (requests[t] == MPI_REQUEST_NULL) continue;
      busy = true;
      // Where processes may not read each other's memory, a message goes in fragments that both ends must keep moving.
      wake(transfer.peer, Listener::worker);
    }
    if (!busy) return;
    sleep(Listener::worker, moved);
  }
}

}  // namespace gradparity::comm::mpi
