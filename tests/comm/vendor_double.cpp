#include "tests/comm/vendor_double.h"

#include <algorithm>
#include <cstring>
#include <cuda_runtime_api.h>
#include <fmt/format.h>
#include <list>
#include <map>
#include <memory>
#include <mpi.h>
#include <nccl.h>
#include <optional>

#include "harness/core/dtype.h"

using gradparity::DType;
using gradparity::comm::test::Stream;
using gradparity::comm::test::vendor;

gradparity::comm::test::Vendor& gradparity::comm::test::vendor() {
  static Vendor state;
  return state;
}

struct ncclComm {
  int tag = 0, rank = 0, device = 0;
  std::vector<int> processes;  // by rank; -1 until that one has said hello
  int delay = 2;               // polls until the last call has gone through
  std::function<void()> launch;
  bool aborted = false, launched = false, working = false;
};

namespace {

Stream default_stream;
std::list<ncclComm> comms;
int group_depth = 0;
Stream grouped_sends, grouped_receives;
ncclComm* grouped_comm = nullptr;
cudaStream_t grouped_stream = nullptr;

Stream& stream_of(cudaStream_t stream) {
  return stream != nullptr ? *reinterpret_cast<Stream*>(stream) : default_stream;
}
bool fails(const char* name) { return vendor().failing == name; }

bool rule(bool kept, const std::string& text) {
  if (!kept) vendor().misuse.push_back(text);
  return kept;
}

bool ready(const ncclComm& comm) { return comm.delay == 0 && std::ranges::count(comm.processes, -1) == 0; }

void post(int process, int tag, std::string bytes) {
  static std::list<std::pair<std::string, MPI_Request>> outbox;
  outbox.remove_if([](auto& sent) {
    int done = 0;
    MPI_Test(&sent.second, &done, MPI_STATUS_IGNORE);
    return done != 0;
  });
  auto& [kept, request] = outbox.emplace_back(std::move(bytes), MPI_REQUEST_NULL);
  MPI_Isend(kept.data(), static_cast<int>(kept.size()), MPI_BYTE, process, tag, MPI_COMM_WORLD, &request);
}

std::optional<std::string> fetch(int process, int tag) {
  int any = 0, size = 0;
  MPI_Status status;
  MPI_Iprobe(process, tag, MPI_COMM_WORLD, &any, &status);
  if (any == 0) return std::nullopt;
  MPI_Get_count(&status, MPI_BYTE, &size);
  std::string bytes(size, 0);
  MPI_Recv(bytes.data(), size, MPI_BYTE, process, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  return bytes;
}

DType dtype_of(ncclDataType_t type) {
  // In the order of nccl.h.
  return std::array{DType::i8,  DType::u8,   DType::i32,  DType::u32,  DType::i64,
                    DType::u64, DType::fp16, DType::fp32, DType::fp64, DType::bf16}
      .at(type);
}

// A message is the call's terms, which must be the same at both ends, and then the data.
std::function<bool()> sender(ncclComm* comm, int peer, const std::string& terms, const void* data, std::size_t bytes) {
  return [=] {
    post(comm->processes.at(peer), comm->tag + 1, terms + std::string(static_cast<const char*>(data), bytes));
    return true;
  };
}

std::function<bool()> receiver(ncclComm* comm, int peer, const std::string& terms, void* data, std::size_t bytes) {
  return [=] {
    const auto message = fetch(comm->processes.at(peer), comm->tag + 1);
    if (message && rule(message->starts_with(terms), "the ranks disagree on " + terms)) {
      std::memcpy(data, message->data() + terms.size(), bytes);
    }
    return message.has_value();
  };
}

bool usable(ncclComm* comm) {
  return rule(!comm->aborted, "used after the abort") && rule(ready(*comm), "used while in progress") &&
         rule(comm->device == vendor().device, "used on another device");
}

ncclResult_t enqueue(ncclComm* comm, cudaStream_t stream, const Stream& work) {
  comm->delay = 2;
  comm->launch = [=] {
    comm->launched = comm->working = true;
    for (const auto& piece : work) {
      stream_of(stream).emplace_back([=] { return comm->aborted || (!fails("stall") && piece()); });
    }
    stream_of(stream).emplace_back([=] { return comm->working = false, true; });
  };
  return ncclInProgress;
}

// Every rank gets every input, end to end, and `finish` makes its result from them.
ncclResult_t collective(const char* name, const void* input, std::size_t count, ncclDataType_t type, int detail,
                        ncclComm* comm, cudaStream_t stream, const std::function<void(const std::byte*)>& finish) {
  if (fails(name)) return ncclInternalError;
  if (!usable(comm) || !rule(input != nullptr, "a null buffer")) return ncclInvalidUsage;
  const std::string terms = fmt::format("{} {} {} {};", name, count, static_cast<int>(type), detail);
  const std::size_t bytes = count * size_of(dtype_of(type));
  const auto all = std::make_shared<std::vector<std::byte>>(bytes * comm->processes.size());
  Stream work;
  for (int p = 0; p < comm->processes.size(); ++p) {
    work.push_front(sender(comm, p, terms, input, bytes));
    work.push_back(receiver(comm, p, terms, all->data() + p * bytes, bytes));
  }
  work.emplace_back([=] { return finish(all->data()), true; });
  return enqueue(comm, stream, work);
}

ncclResult_t reduction(const char* name, const void* input, void* output, std::size_t total, std::size_t first,
                       std::size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm* comm, cudaStream_t stream) {
  return collective(name, input, total, type, op, comm, stream, [=](const std::byte* all) {
    const DType dtype = dtype_of(type);
    const std::size_t ranks = comm->processes.size(), width = size_of(dtype);
    for (std::size_t i = 0; i < count; ++i) {
      double result = load(all + (first + i) * width, dtype);
      for (std::size_t r = 1; r < ranks; ++r) {
        const double next = load(all + (r * total + first + i) * width, dtype);
        result = op == ncclMax    ? std::max(result, next)
                 : op == ncclMin  ? std::min(result, next)
                 : op == ncclProd ? result * next
                                  : result + next;
      }
      store(static_cast<std::byte*>(output) + i * width, dtype, op == ncclAvg ? result / ranks : result);
    }
  });
}

bool join_group(ncclComm* comm, cudaStream_t stream) {
  const bool same = grouped_comm == nullptr || (grouped_comm == comm && grouped_stream == stream);
  grouped_comm = comm;
  grouped_stream = stream;
  return usable(comm) && rule(group_depth > 0, "a send or receive outside a group") && rule(same, "a mixed group");
}

}  // namespace

cudaError_t cudaDriverGetVersion(int* version) { return *version = vendor().driver, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = vendor().devices;
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= vendor().devices || fails(__func__)) return cudaErrorInvalidDevice;
  vendor().device = device;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (fails("stream")) return cudaErrorIllegalAddress;
  Stream& queue = stream_of(stream);
  while (!queue.empty() && queue.front()()) queue.pop_front();
  return queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

// The contract suite reads a lone rank's result at once, so on an idle stream the copy is done at once.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  rule(kind == cudaMemcpyDeviceToDevice, "a copy that is not within the device");
  const auto copy = [=] { return std::memcpy(to, from, bytes), true; };
  cudaStreamQuery(nullptr);
  stream_of(stream).empty() ? static_cast<void>(copy()) : stream_of(stream).push_back(copy);
  return cudaSuccess;
}

ncclResult_t ncclGetVersion(int* version) { return *version = vendor().release, ncclSuccess; }

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "from the double"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (fails(__func__)) return ncclSystemError;
  static int made = 0;
  int process = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &process);
  const int tag = 2 * (++made * 16 + process);
  std::memcpy(id->internal + sizeof id->internal - sizeof tag, &tag, sizeof tag);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  if (fails(__func__)) return ncclSystemError;
  rule(config->size == sizeof *config && config->blocking == 0, "a blocking communicator cannot be aborted");
  *comm = &comms.emplace_back(ncclComm{.rank = rank, .device = vendor().device, .processes = std::vector(ranks, -1)});
  std::memcpy(&(*comm)->tag, id.internal + sizeof id.internal - sizeof(int), sizeof(int));
  int processes = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  for (int p = 0; p < processes; ++p) post(p, (*comm)->tag, std::to_string(rank));
  ++vendor().connected;
  ++vendor().alive;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (!rule(!comm->aborted, "polled after the abort")) return ncclInvalidArgument;
  int processes = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  for (int p = 0; p < processes && std::ranges::count(comm->processes, -1) != 0; ++p) {
    if (const auto hello = fetch(p, comm->tag)) {
      rule(std::exchange(comm->processes.at(std::stoi(*hello)), p) == -1, "two processes have one rank");
    }
  }
  comm->delay = std::max(comm->delay - 1, 0);
  if (comm->delay == 0 && comm->launch) std::exchange(comm->launch, {})();
  *state = comm->launched && fails("async") ? ncclRemoteError : ready(*comm) ? ncclSuccess : ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  rule(!std::exchange(comm->aborted, true), "aborted twice");
  rule(group_depth == 0, "a group was left open");
  const auto at_work = [](const ncclComm& other) { return !other.aborted && other.working; };
  rule(std::ranges::none_of(comms, at_work), "an abort would wait for another communicator's kernel");
  --vendor().alive;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return reduction(__func__, input, output, count, 0, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  const std::size_t total = count * comm->processes.size();
  return reduction(__func__, input, output, total, count * comm->rank, count, type, op, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const std::size_t bytes = count * size_of(dtype_of(type)) * comm->processes.size();
  return collective(__func__, input, count, type, 0, comm, stream,
                    [=](const std::byte* all) { std::memcpy(output, all, bytes); });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (fails(__func__) || !join_group(comm, stream)) return ncclInvalidUsage;
  const std::string terms = fmt::format("send {} {};", count, static_cast<int>(type));
  grouped_sends.push_back(sender(comm, peer, terms, data, count * size_of(dtype_of(type))));
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  if (!join_group(comm, stream)) return ncclInvalidUsage;
  const std::string terms = fmt::format("send {} {};", count, static_cast<int>(type));
  grouped_receives.push_back(receiver(comm, peer, terms, data, count * size_of(dtype_of(type))));
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++group_depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (!rule(group_depth > 0, "a group was ended twice")) return ncclInvalidUsage;
  if (--group_depth > 0 || grouped_comm == nullptr) return ncclSuccess;
  Stream work = std::exchange(grouped_sends, {});
  for (auto& receive : std::exchange(grouped_receives, {})) work.push_back(std::move(receive));
  return enqueue(std::exchange(grouped_comm, nullptr), grouped_stream, work);
}
