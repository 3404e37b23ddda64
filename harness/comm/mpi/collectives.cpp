#include "harness/comm/mpi/collectives.h"

#include <algorithm>

namespace gradparity::comm::mpi {
namespace {

using Bytes = std::span<std::byte>;

constexpr std::size_t kWidest = 8;    // bytes in an element
constexpr std::size_t kSmall = 2048;  // up to here a message costs the same whatever its size

// At most `bytes` from `offset`, cut short at the buffer's end.
Bytes slice(const Buffer& buffer, std::size_t offset, std::size_t bytes) {
  offset = std::min(offset, bytes_of(buffer));
  return {at(buffer, offset), std::min(bytes, bytes_of(buffer) - offset)};
}

}  // namespace

HostCollectives::HostCollectives(Link& link, std::size_t chunk_bytes)
    : link_(link), chunk_(chunk_bytes), slots_(std::max(chunk_bytes, kWidest * link.processes())) {
  sends_.reserve(link.processes());
  receives_.reserve(link.processes());
  inputs_.reserve(link.processes());
}

std::size_t HostCollectives::slot_bytes(const Operation& operation) const {
  return slots_.size() / operation.group.size() / kWidest * kWidest;
}

template <class Send, class Receive>
void HostCollectives::exchange(const Operation& operation, Send send, Receive receive) {
  sends_.clear();
  receives_.clear();
  for (int m = 0; m < operation.group.size(); ++m) {
    if (m == operation.index) continue;
    const Bytes out = send(m), in = receive(m);
    sends_.push_back({operation.group[m], out.data(), out.size()});
    receives_.push_back({operation.group[m], in.data(), in.size()});
  }
  link_.exchange(sends_, receives_, chunk_);
}

template <class Part>
void HostCollectives::reduce_parts(const Operation& operation, Part part, std::byte* result) {
  const Bytes own = part(operation.index);
  const auto slot = [&](int m) { return Bytes(slots_).subspan(m * slot_bytes(operation), own.size()); };
  exchange(operation, part, slot);
  inputs_.clear();
  for (int m = 0; m < operation.group.size(); ++m) inputs_.push_back((m == operation.index ? own : slot(m)).data());
  const DType dtype = operation.input.dtype;
  reduce(inputs_, {result, own.size() / size_of(dtype), dtype}, operation.how);
}

void HostCollectives::all_reduce(const Operation& operation) {
  const Buffer& values = operation.input;
  const std::size_t bytes = bytes_of(values), ranks = operation.group.size();
  if (bytes <= std::min(kSmall, slot_bytes(operation))) {
    return reduce_parts(operation, [&](int) { return slice(values, 0, bytes); }, at(values, 0));
  }
  // Each member reduces one part and hands it round, a stretch at a time, while that is still in the cache.
  const std::size_t each = std::min(slot_bytes(operation), (bytes / ranks / kWidest + 1) * kWidest);
  for (std::size_t start = 0; start < bytes; start += each * ranks) {
    const auto part = [&](int m) { return slice(values, start + m * each, each); };
    reduce_parts(operation, part, part(operation.index).data());
    exchange(operation, [&](int) { return part(operation.index); }, part);
  }
}

void HostCollectives::perform(const Operation& operation) {
  const Buffer &input = operation.input, &output = operation.output;
  const std::size_t in = bytes_of(input), out = bytes_of(output);
  switch (operation.op) {
    case Op::all_reduce: return all_reduce(operation);
    case Op::reduce_scatter:
      for (std::size_t start = 0; start < out; start += slot_bytes(operation)) {
        const std::size_t bytes = std::min(slot_bytes(operation), out - start);
        reduce_parts(operation, [&](int m) { return slice(input, m * out + start, bytes); }, at(output, start));
      }
      return;
    case Op::all_gather:
      exchange(operation, [&](int) { return slice(input, 0, in); }, [&](int m) { return slice(output, m * in, in); });
      return copy_bytes(at(output, operation.index * in), input.data, in);
    case Op::barrier: return;  // agreeing on it was the barrier
  }
}

void HostCollectives::perform(const Exchange& exchange) {
  const auto list = [&](const std::vector<Part>& parts, std::vector<Transfer>& transfers) {
    transfers.clear();
    for (const auto& [member, values] : parts)
      transfers.push_back({exchange.group[member], at(values, 0), bytes_of(values)});
  };
  list(exchange.sends, sends_);
  list(exchange.receives, receives_);
  link_.exchange(sends_, receives_, chunk_);
}

}  // namespace gradparity::comm::mpi
