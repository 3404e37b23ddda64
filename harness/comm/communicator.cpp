#include "harness/comm/communicator.h"

#include <algorithm>
#include <array>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <utility>

#include "harness/comm/history.h"
#include "harness/comm/transport.h"

namespace gradparity::comm {
namespace {

bool reduces(Op op) { return op == Op::all_reduce || op == Op::reduce_scatter; }

bool overlap(const Buffer& a, const Buffer& b) {
  const std::less<> before;
  return a.count != 0 && b.count != 0 && before(at(a, 0), at(b, bytes_of(b))) && before(at(b, 0), at(a, bytes_of(a)));
}

bool is_null(const Buffer& buffer) { return buffer.count != 0 && buffer.data == nullptr; }

bool overlaps_badly(const Operation& o) {
  if (o.op == Op::all_reduce) return false;
  const bool gathers = o.op == Op::all_gather;
  const Buffer &part = gathers ? o.input : o.output, &whole = gathers ? o.output : o.input;
  return overlap(part, whole) && part.data != at(whole, o.index * bytes_of(part));
}

// What is wrong with one rank's own arguments, if anything.
std::string flaw_of(const Operation& o) {
  const std::size_t ranks = o.group.size();
  const std::size_t in = o.input.count * (o.op == Op::all_gather ? ranks : 1);
  const std::size_t out = o.output.count * (o.op == Op::reduce_scatter ? ranks : 1);
  if (in != out) {
    return fmt::format("{} elements in and {} out do not fit {} ranks", o.input.count, o.output.count, ranks);
  }
  if (o.input.dtype != o.output.dtype) return fmt::format("the output is {}", name_of(o.output.dtype));
  if (in != 0 && (o.input.data == nullptr || o.output.data == nullptr)) return "a buffer is null";
  if (reduces(o.op) && o.input.dtype == DType::boolean) return "bool cannot be reduced; use uint8";
  return overlaps_badly(o) ? "the input and the output overlap" : "";
}

[[noreturn]] void refuse(const Collective& line, const std::string& flaw) {
  throw std::invalid_argument(fmt::format("{}: {}", describe(line), flaw));
}

// Cuts a buffer into a part for each rank of a group.
std::vector<Part> cut(const Collective& line, const Buffer& whole, std::span<const std::size_t> counts,
                      std::size_t ranks) {
  if (counts.size() != ranks) refuse(line, fmt::format("{} counts do not fit {} ranks", counts.size(), ranks));
  if (is_null(whole)) refuse(line, "a buffer is null");
  std::vector<Part> parts;
  std::size_t used = 0;
  for (int m = 0; m < ranks && counts[m] <= whole.count - used; used += counts[m++]) {
    parts.push_back({m, {at(whole, used * size_of(whole.dtype)), counts[m], whole.dtype}});
  }
  if (parts.size() != ranks || used != whole.count) {
    refuse(line, fmt::format("the counts {} do not add up to {} elements", fmt::join(counts, ", "), whole.count));
  }
  return parts;
}

int index_in(const std::vector<int>& group, int rank) {
  return static_cast<int>(std::ranges::find(group, rank) - group.begin());
}

}  // namespace

Communicator::Communicator(Mesh mesh, int rank, Transport& transport)
    : mesh_(std::move(mesh)), rank_(rank), transport_(transport) {}

bool Communicator::takes_device_memory() const { return transport_.takes_device_memory(); }

void Communicator::all_reduce(Buffer values, Reduce how, const Call& call) {
  perform({.op = Op::all_reduce, .input = values, .output = values, .how = how}, call);
}

void Communicator::reduce_scatter(Buffer input, Buffer output, Reduce how, const Call& call) {
  perform({.op = Op::reduce_scatter, .input = input, .output = output, .how = how}, call);
}

void Communicator::all_gather(Buffer input, Buffer output, const Call& call) {
  perform({.op = Op::all_gather, .input = input, .output = output}, call);
}

void Communicator::barrier(const Call& call) { perform({.op = Op::barrier}, call); }

void Communicator::all_to_all(Buffer input, std::span<const std::size_t> sent, Buffer output,
                              std::span<const std::size_t> received, const Call& call) {
  Collective line = line_for("all_to_all", call);
  line.dtype = input.dtype;
  line.elements = static_cast<Index>(input.count);
  Exchange exchange{.group = mesh_.group_of(rank_, line.axes), .stream = call.stream};
  exchange.index = index_in(exchange.group, rank_);
  exchange.sends = cut(line, input, sent, exchange.group.size());
  exchange.receives = cut(line, output, received, exchange.group.size());
  if (input.dtype != output.dtype) refuse(line, fmt::format("the output is {}", name_of(output.dtype)));
  if (sent[exchange.index] != received[exchange.index]) {
    refuse(line,
           fmt::format("it sends itself {} elements, and expects {}", sent[exchange.index], received[exchange.index]));
  }
  if (overlap(input, output)) refuse(line, "the input and the output overlap");
  if (exchange.group.size() == 1) return transport_.copy(input, output, call.stream);
  trace_.push_back(line);
  Counts counts{{sent.begin(), sent.end()}, {received.begin(), received.end()}};
  transport_.exchange({.call = std::move(line), .counts = std::move(counts)}, exchange);
}

void Communicator::send(Buffer values, int to, const Call& call) {
  transfer(std::array{half_for("send", values, to, call)}, call.stream);
}

void Communicator::receive(Buffer values, int from, const Call& call) {
  transfer(std::array{half_for("receive", values, from, call)}, call.stream);
}

void Communicator::send_receive(Buffer outgoing, int to, Buffer incoming, int from, const Call& call) {
  const std::array halves{half_for("send", outgoing, to, call), half_for("receive", incoming, from, call)};
  const Collective &out = halves[0].call, &in = halves[1].call;
  if (overlap(outgoing, incoming)) refuse(out, "the outgoing and the incoming buffer overlap");
  if (out.peer != rank_ || in.peer != rank_) return transfer(halves, call.stream);
  if (!fit(out, in)) refuse(out, "it does not fit its own " + describe(in));
  transport_.copy(outgoing, incoming, call.stream);
}

std::vector<Collective> Communicator::take_trace() { return std::exchange(trace_, {}); }

Collective Communicator::line_for(const char* op, const Call& call) const {
  return {
      .op = op, .axes = mesh_.wide(call.axes), .phase = call.phase, .microbatch = call.microbatch, .keys = call.keys};
}

Half Communicator::half_for(const char* op, Buffer values, int peer, const Call& call) const {
  Collective line = line_for(op, call);
  line.dtype = values.dtype;
  line.elements = static_cast<Index>(values.count);
  const std::vector<int> group = mesh_.group_of(rank_, line.axes);
  if (peer < 0 || peer >= group.size()) refuse(line, fmt::format("peer {} is not among {} ranks", peer, group.size()));
  line.peer = group[peer];
  if (is_null(values)) refuse(line, "a buffer is null");
  return {std::move(line), values};
}

void Communicator::transfer(std::span<const Half> halves, void* stream) {
  for (const Half& half : halves) {
    if (half.call.peer == rank_) refuse(half.call, "a rank can be its own peer only in both halves of a send_receive");
  }
  for (const Half& half : halves) trace_.push_back(half.call);
  transport_.transfer(rank_, halves, stream);
}

void Communicator::perform(Operation operation, const Call& call) {
  Collective line = line_for(name_of(operation.op).c_str(), call);
  if (reduces(operation.op)) line.reduce = name_of(operation.how);
  if (operation.op != Op::barrier) {
    line.dtype = operation.input.dtype;
    line.elements = static_cast<Index>(operation.input.count);
  }
  operation.group = mesh_.group_of(rank_, line.axes);
  operation.index = index_in(operation.group, rank_);
  operation.stream = call.stream;
  if (const std::string flaw = flaw_of(operation); !flaw.empty()) refuse(line, flaw);
  if (operation.group.size() == 1) return transport_.copy(operation.input, operation.output, call.stream);
  trace_.push_back(line);
  transport_.perform({std::move(line)}, operation);
}

}  // namespace gradparity::comm
