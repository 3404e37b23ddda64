#include "harness/comm/mpi/native.h"

#include <algorithm>
#include <climits>

#include "harness/comm/mpi/reductions.h"
#include "harness/comm/reduce.h"

namespace gradparity::comm::mpi {
namespace {

constexpr std::size_t kWidest = 8;  // bytes in an element

}  // namespace

NativeCollectives::Parts::Parts(std::size_t chunk, int processes)
    : packed_(chunk), counts_(processes), offsets_(processes) {
  parts_.reserve(processes);
}

void NativeCollectives::Parts::split(const Buffer& whole, std::size_t members) {
  const std::size_t each = bytes_of(whole) / members;
  parts_.clear();
  for (std::size_t m = 0; m < members; ++m) parts_.emplace_back(at(whole, m * each), each);
}

void NativeCollectives::Parts::split(const std::vector<Part>& parts) {
  parts_.clear();
  for (const Part& part : parts) parts_.emplace_back(at(part.values, 0), bytes_of(part.values));
}

std::size_t NativeCollectives::Parts::longest() const {
  return std::ranges::max(parts_, {}, &std::span<std::byte>::size).size();
}

void NativeCollectives::Parts::select(std::size_t start, std::size_t most) {
  int total = 0;
  for (std::size_t m = 0; m < parts_.size(); ++m) {
    counts_[m] = static_cast<int>(std::min(most, parts_[m].size() - std::min(start, parts_[m].size())));
    offsets_[m] = total;
    total += counts_[m];
  }
  start_ = start;
  // An empty buffer may be null, or share its address with the other one, and MPI refuses that.
  whole_ = start == 0 && longest() <= most && total != 0;
}

void NativeCollectives::Parts::pack() {
  for (std::size_t m = 0; m < parts_.size() && !whole_; ++m) {
    if (counts_[m] != 0) copy_bytes(data() + offsets_[m], &parts_[m][start_], counts_[m]);
  }
}

void NativeCollectives::Parts::unpack() {
  for (std::size_t m = 0; m < parts_.size() && !whole_; ++m) {
    if (counts_[m] != 0) copy_bytes(&parts_[m][start_], data() + offsets_[m], counts_[m]);
  }
}

NativeCollectives::NativeCollectives(Link& link, std::size_t chunk_bytes)
    : link_(link),
      chunk_(std::clamp<std::size_t>(chunk_bytes, kWidest * link.processes(), INT_MAX)),
      in_(chunk_, link.processes()),
      out_(chunk_, link.processes()) {}

std::size_t NativeCollectives::stretch(std::size_t members) const { return chunk_ / members / kWidest * kWidest; }

template <class Start>
void NativeCollectives::call(const std::vector<int>& group, Start start) {
  MPI_Request request = MPI_REQUEST_NULL;
  start(link_.communicator_of(group), &request);
  link_.finish(request, group);
}

void NativeCollectives::all_reduce(const Operation& o) {
  const Reduction how = reduction_for(o.input.dtype, o.how);
  const std::size_t width = size_of(o.input.dtype), most = stretch(1) / width;
  for (std::size_t first = 0; first < o.input.count; first += most) {
    const Buffer values{at(o.input, first * width), std::min(most, o.input.count - first), o.input.dtype};
    call(o.group, [&](MPI_Comm comm, MPI_Request* request) {
      MPI_Iallreduce(MPI_IN_PLACE, values.data, static_cast<int>(values.count), how.type, how.op, comm, request);
    });
    if (o.how == Reduce::avg) average(values, o.group.size());
  }
}

void NativeCollectives::reduce_scatter(const Operation& o) {
  const Reduction how = reduction_for(o.input.dtype, o.how);
  const std::size_t most = stretch(o.group.size());
  in_.split(o.input, o.group.size());
  for (std::size_t start = 0; start < bytes_of(o.output); start += most) {
    in_.select(start, most);
    in_.pack();
    // The output may be a part of the input, which MPI does not allow.
    const Buffer result{out_.scratch(), in_.counts()[0] / size_of(o.input.dtype), o.input.dtype};
    call(o.group, [&](MPI_Comm comm, MPI_Request* request) {
      MPI_Ireduce_scatter_block(in_.data(), result.data, static_cast<int>(result.count), how.type, how.op, comm,
                                request);
    });
    if (o.how == Reduce::avg) average(result, o.group.size());
    copy_bytes(at(o.output, start), result.data, bytes_of(result));
  }
}

void NativeCollectives::all_gather(const Operation& o) {
  const std::size_t most = stretch(o.group.size());
  out_.split(o.output, o.group.size());
  for (std::size_t start = 0; start < bytes_of(o.input); start += most) {
    out_.select(start, most);
    const int bytes = out_.counts()[0];
    copy_bytes(out_.data() + out_.offsets()[o.index], at(o.input, start), bytes);
    call(o.group, [&](MPI_Comm comm, MPI_Request* request) {
      MPI_Iallgather(MPI_IN_PLACE, bytes, MPI_BYTE, out_.data(), bytes, MPI_BYTE, comm, request);
    });
    out_.unpack();
  }
}

void NativeCollectives::all_to_all(const Operation& o) {
  const std::size_t most = stretch(o.group.size());
  in_.split(o.input, o.group.size());
  out_.split(o.output, o.group.size());
  for (std::size_t start = 0; start < in_.longest(); start += most) {
    in_.select(start, most);
    out_.select(start, most);
    in_.pack();
    call(o.group, [&](MPI_Comm comm, MPI_Request* request) {
      MPI_Ialltoall(in_.data(), in_.counts()[0], MPI_BYTE, out_.data(), out_.counts()[0], MPI_BYTE, comm, request);
    });
    out_.unpack();
  }
}

void NativeCollectives::broadcast(const Operation& o) {
  for (std::size_t start = 0; start < bytes_of(o.input); start += chunk_) {
    const int bytes = static_cast<int>(std::min(chunk_, bytes_of(o.input) - start));
    call(o.group, [&](MPI_Comm comm, MPI_Request* request) {
      MPI_Ibcast(at(o.input, start), bytes, MPI_BYTE, o.root, comm, request);
    });
  }
}

void NativeCollectives::perform(const Operation& operation) {
  switch (operation.op) {
    case Op::all_reduce: return all_reduce(operation);
    case Op::reduce_scatter: return reduce_scatter(operation);
    case Op::all_gather: return all_gather(operation);
    case Op::all_to_all: return all_to_all(operation);
    case Op::broadcast: return broadcast(operation);
    case Op::barrier: return;  // agreeing on it was the barrier
  }
}

void NativeCollectives::perform(const Trade& trade) {
  const std::size_t most = stretch(trade.group.size());
  in_.split(trade.sends);
  out_.split(trade.receives);
  // Every member must make as many rounds as the longest part of all needs.
  auto longest = static_cast<std::int64_t>(in_.longest());
  call(trade.group, [&](MPI_Comm comm, MPI_Request* request) {
    MPI_Iallreduce(MPI_IN_PLACE, &longest, 1, MPI_INT64_T, MPI_MAX, comm, request);
  });
  for (std::size_t start = 0; start < longest; start += most) {
    in_.select(start, most);
    out_.select(start, most);
    in_.pack();
    call(trade.group, [&](MPI_Comm comm, MPI_Request* request) {
      MPI_Ialltoallv(in_.data(), in_.counts(), in_.offsets(), MPI_BYTE, out_.data(), out_.counts(), out_.offsets(),
                     MPI_BYTE, comm, request);
    });
    out_.unpack();
  }
}

}  // namespace gradparity::comm::mpi
