#include "harness/comm/communicator.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <fmt/format.h>
#include <utility>

#include "harness/comm/transport.h"

namespace gradparity::comm {
namespace {

constexpr std::array kOpNames{"all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "barrier"};
constexpr std::array kReduceNames{"sum", "avg", "max", "min"};

bool reduces(Op op) { return op == Op::all_reduce || op == Op::reduce_scatter; }

bool overlaps_badly(const Operation& o) {
  if (o.op == Op::all_reduce || o.op == Op::broadcast) return false;
  const bool gathers = o.op == Op::all_gather;
  const Buffer &part = gathers ? o.input : o.output, &whole = gathers ? o.output : o.input;
  const std::less<> before;
  if (!before(at(part, 0), at(whole, bytes_of(whole))) || !before(at(whole, 0), at(part, bytes_of(part)))) return false;
  if (o.op == Op::all_to_all && o.group.size() > 1) return true;
  return part.data != at(whole, o.index * bytes_of(part));
}

// What is wrong with one rank's own arguments, if anything.
std::string flaw_of(const Operation& o) {
  const std::size_t ranks = o.group.size();
  const std::size_t in = o.input.count * (o.op == Op::all_gather ? ranks : 1);
  const std::size_t out = o.output.count * (o.op == Op::reduce_scatter ? ranks : 1);
  if (in != out || (o.op == Op::all_to_all && in % ranks != 0)) {
    return fmt::format("{} elements in and {} out do not fit {} ranks", o.input.count, o.output.count, ranks);
  }
  if (o.input.dtype != o.output.dtype) return fmt::format("the output is {}", name_of(o.output.dtype));
  if (in != 0 && (o.input.data == nullptr || o.output.data == nullptr)) return "a buffer is null";
  if (o.root < 0 || o.root >= ranks) return fmt::format("root {} is not among {} ranks", o.root, ranks);
  if (reduces(o.op) && o.input.dtype == DType::boolean) return "bool cannot be reduced; use uint8";
  return overlaps_badly(o) ? "the input and the output overlap" : "";
}

}  // namespace

void copy_bytes(void* to, const void* from, std::size_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

void Transport::copy(const Buffer& from, const Buffer& to, void* /*stream*/) {
  copy_bytes(to.data, from.data, bytes_of(from));
}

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

void Communicator::all_to_all(Buffer input, Buffer output, const Call& call) {
  perform({.op = Op::all_to_all, .input = input, .output = output}, call);
}

void Communicator::broadcast(Buffer values, int root, const Call& call) {
  perform({.op = Op::broadcast, .input = values, .output = values, .root = root}, call);
}

void Communicator::barrier(const Call& call) { perform({.op = Op::barrier}, call); }

std::vector<Collective> Communicator::take_ledger() { return std::exchange(ledger_, {}); }

void Communicator::perform(Operation operation, const Call& call) {
  Collective line{.op = kOpNames.at(static_cast<std::size_t>(operation.op)),
                  .axes = mesh_.wide(call.axes),
                  .phase = call.phase,
                  .microbatch = call.microbatch,
                  .keys = call.keys};
  if (reduces(operation.op)) line.reduce = kReduceNames.at(static_cast<std::size_t>(operation.how));
  if (operation.op != Op::barrier) {
    line.dtype = operation.input.dtype;
    line.elements = static_cast<Index>(operation.input.count);
  }
  operation.group = mesh_.group_of(rank_, line.axes);
  operation.index = static_cast<int>(std::ranges::find(operation.group, rank_) - operation.group.begin());
  operation.stream = call.stream;
  if (const std::string flaw = flaw_of(operation); !flaw.empty()) {
    throw std::invalid_argument(fmt::format("{}: {}", describe(line), flaw));
  }
  if (operation.group.size() == 1) return transport_.copy(operation.input, operation.output, call.stream);
  ledger_.push_back(line);
  transport_.perform({std::move(line), operation.root}, operation);
}

}  // namespace gradparity::comm
