#include "harness/comm/mpi/native.h"

#include <algorithm>
#include <array>
#include <climits>

namespace gradparity::comm::mpi {
namespace {

constexpr std::size_t kWidest = 8;  // bytes in an element

constexpr std::array kTypes{DType::fp64, DType::fp32, DType::bf16, DType::fp16, DType::e4m3, DType::e5m2, DType::i64,
                            DType::i32,  DType::i16,  DType::i8,   DType::u64,  DType::u32,  DType::u16,  DType::u8};

// An operator is told nothing but the datatype, so each dtype has one of its own.
const std::array<MPI_Datatype, kTypes.size()>& own_types() {
  static const auto types = [] {
    std::array<MPI_Datatype, kTypes.size()> made{};
    for (std::size_t t = 0; t < made.size(); ++t) {
      const std::size_t width = size_of(kTypes[t]);
      MPI_Type_dup(width == 8   ? MPI_UINT64_T
                   : width == 4 ? MPI_UINT32_T
                   : width == 2 ? MPI_UINT16_T
                                : MPI_UINT8_T,
                   &made[t]);
    }
    return made;
  }();
  return types;
}

// MPI calls it from whichever thread is making progress.
template <Reduce kHow>
void combine(void* earlier, void* later, int* count, MPI_Datatype* type) {
  const DType dtype = kTypes[std::ranges::find(own_types(), *type) - own_types().begin()];
  const std::array inputs{static_cast<const std::byte*>(earlier), static_cast<const std::byte*>(later)};
  reduce(inputs, {later, static_cast<std::size_t>(*count), dtype}, kHow);
}

// A maximum of +0 and -0 is whichever came first. Were it declared commutative, replicas could get different bits.
template <Reduce kHow>
MPI_Op own_op() {
  static const auto op = [] {
    MPI_Op made = MPI_OP_NULL;
    MPI_Op_create(combine<kHow>, kHow == Reduce::sum ? 1 : 0, &made);
    return made;
  }();
  return op;
}

// The datatypes and operators with which MPI reduces our dtypes.
struct Reduction {
  MPI_Datatype type;
  MPI_Op op;
};

// It gives a sum for Reduce::avg. MPI must have started; what this registers lasts until MPI ends.
//
// Sums of 32 and 64 bits are MPI's own. The rest is registered, and computes as `reduce` does: MPI has no narrow
// floats, its maxima may drop a NaN, and Open MPI's vector code lets narrow integers saturate.
Reduction reduction_for(DType dtype, Reduce how) {
  MPI_Datatype own = own_types().at(std::ranges::find(kTypes, dtype) - kTypes.begin());
  if (how == Reduce::max) return {own, own_op<Reduce::max>()};
  if (how == Reduce::min) return {own, own_op<Reduce::min>()};
  switch (dtype) {
    case DType::fp64: return {MPI_DOUBLE, MPI_SUM};
    case DType::fp32: return {MPI_FLOAT, MPI_SUM};
    // Unsigned sums wrap, and have the bits of the signed ones.
    case DType::i64:
    case DType::u64: return {MPI_UINT64_T, MPI_SUM};
    case DType::i32:
    case DType::u32: return {MPI_UINT32_T, MPI_SUM};
    default: return {own, own_op<Reduce::sum>()};
  }
}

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

void NativeCollectives::perform(const Operation& operation) {
  switch (operation.op) {
    case Op::all_reduce: return all_reduce(operation);
    case Op::reduce_scatter: return reduce_scatter(operation);
    case Op::all_gather: return all_gather(operation);
    case Op::barrier: return;  // agreeing on it was the barrier
  }
}

void NativeCollectives::perform(const Exchange& exchange) {
  const std::size_t most = stretch(exchange.group.size());
  in_.split(exchange.sends);
  out_.split(exchange.receives);
  // Every member must make as many rounds as the longest part of all needs.
  auto longest = static_cast<std::int64_t>(in_.longest());
  call(exchange.group, [&](MPI_Comm comm, MPI_Request* request) {
    MPI_Iallreduce(MPI_IN_PLACE, &longest, 1, MPI_INT64_T, MPI_MAX, comm, request);
  });
  for (std::size_t start = 0; start < longest; start += most) {
    in_.select(start, most);
    out_.select(start, most);
    in_.pack();
    call(exchange.group, [&](MPI_Comm comm, MPI_Request* request) {
      MPI_Ialltoallv(in_.data(), in_.counts(), in_.offsets(), MPI_BYTE, out_.data(), out_.counts(), out_.offsets(),
                     MPI_BYTE, comm, request);
    });
    out_.unpack();
  }
}

}  // namespace gradparity::comm::mpi
