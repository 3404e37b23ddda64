#include "harness/run/sharded_run.h"

#include <c10/core/DeviceGuard.h>

#include "harness/faults/catalogue.h"
#include "harness/run/recording.h"

namespace gradparity::run {
namespace {

// Byte strings one after another, each behind its length.
void append_part(std::string& bytes, const std::string& part) {
  const std::uint64_t length = part.size();
  bytes.append(reinterpret_cast<const char*>(&length), sizeof length).append(part);
}

std::vector<std::string_view> parts_of(std::string_view bytes) {
  std::vector<std::string_view> parts;
  for (std::uint64_t length = 0; !bytes.empty(); bytes.remove_prefix(sizeof length + length)) {
    std::memcpy(&length, bytes.data(), sizeof length);
    parts.push_back(bytes.substr(sizeof length, length));
  }
  return parts;
}

std::string to_bytes(const reference::NamedTensors& tensors) {
  capture::Safetensors file;
  for (const auto& [name, tensor] : tensors) file.tensors[name] = stored(tensor);
  return capture::serialize(file);
}

reference::NamedTensors from_bytes(std::string_view bytes, const std::string& source) {
  const auto owner = std::make_shared<const std::string>(bytes);
  return tensors_of(capture::parse_safetensors(*owner, owner, source));
}

}  // namespace

ShardedRun::ShardedRun(parallel::RunSetup job, const std::vector<scenario::Fault>& faults, const Machine& machine,
                       CapturePolicy policy)
    : job_(std::move(job)),
      faults_(faults),
      machine_(machine),
      policy_(std::move(policy)),
      large_(is_large(job_.model.blueprint())),
      seats_(job_.layout.ranks()),
      bytes_{name_of(job_.scenario.train.optimizer.kind), Shape(seats_.size()), Shape(seats_.size())} {}

// The others wait here while the leader runs the reference or judges, so that the step's clock starts for all at once.
// A rank keeps its share of each part of the weights and lets the rest go, so that it never holds the model.
void ShardedRun::begin(const WeightParts& weights) {
  std::string orders = dump({policy_.mode.sketch, weights.size()});
  machine_.world().share(orders);
  const Json given = parse_json(orders, "the leader's orders");
  policy_.mode.sketch = given[0];
  for (std::size_t i = 0; i < given[1]; ++i) {
    const capture::Safetensors own = machine_.leads() ? weights[i]() : capture::Safetensors();
    std::string bytes = machine_.leads() && !machine_.threaded() ? capture::serialize(own) : "";
    machine_.world().share(bytes);
    const auto part = tensors_of(machine_.leads() ? own : capture::parse_safetensors(bytes, nullptr, "weights"));
    for (Seat& seat : seats_) {
      if (seat.rank) seat.rank->load_weights(part);
    }
  }
  if (large_) release_memory();
}

void ShardedRun::be_rank(comm::Communicator& communicator) {
  machine_.use_cores(job_.layout.ranks(), large_);
  const c10::DeviceGuard on_device(machine_.device());
  const int index = communicator.rank();
  Seat& seat = seats_[index];
  if (!seat.rank) {
    seat.seams = faults::attach(faults_, job_, index, step_);
    seat.rank.emplace(job_, communicator, seat.seams);
  }
  seat.rank->collectives().reconnect(communicator);
  capture::Record record = blank_record(job_, index, step_);
  Recorder recorder(record, policy_.mode.sketch);
  record.skipped = !seat.rank->step(step_, recorder);
  record.collectives = communicator.take_trace();
  recorder.finish();
  seat.record = policy_.as_evidence(std::move(record));
  seat.routing = recorder.routing();
  bytes_.by_rank[index] = seat.rank->optimizer().bytes();
  bytes_.adamw_by_rank[index] = seat.rank->optimizer().adamw_bytes();
}

// Ranks on other nodes share no files with the leader, so their records travel as the bytes of those files.
void ShardedRun::gather() {
  const int process = machine_.world().process();
  std::string bytes;
  if (process > 0 && process < std::ssize(seats_)) {
    append_part(bytes, dump({bytes_.by_rank[process], bytes_.adamw_by_rank[process]}));
    append_part(bytes, to_bytes(seats_[process].routing));
    const std::string record = capture::serialize(to_safetensors(std::exchange(seats_[process].record, {})));
    append_part(bytes, record);
  }
  std::vector<std::string> all = machine_.world().collect(std::move(bytes));
  for (std::size_t rank = 1; rank < std::min(all.size(), seats_.size()); ++rank) {
    const auto owner = std::make_shared<const std::string>(std::move(all[rank]));
    const std::string source = fmt::format("rank {}", rank);
    const auto parts = parts_of(*owner);
    const Json counts = parse_json(parts.at(0), source);
    bytes_.by_rank[rank] = counts[0];
    bytes_.adamw_by_rank[rank] = counts[1];
    seats_[rank].routing = from_bytes(parts.at(1), source);
    seats_[rank].record = read_record(capture::parse_safetensors(parts.at(2), owner, source), source);
  }
}

std::shared_ptr<const capture::Step> ShardedRun::step(const WeightParts& weights) {
  ++step_;
  begin(weights);
  failure_ =
      machine_.world().run(job_.layout.mesh(), [this](comm::Communicator& communicator) { be_rank(communicator); });
  if (failure_ || step_ + 1 == job_.scenario.train.steps) {
    for (Seat& seat : seats_) seat.rank.reset();
    if (large_) release_memory();
  }
  if (failure_) return nullptr;
  if (!machine_.threaded()) gather();
  if (!machine_.leads()) return nullptr;
  std::vector<capture::Record> records;
  routing_.emplace_back();
  for (Seat& seat : seats_) {
    records.push_back(std::exchange(seat.record, {}));
    reference::join_choices(routing_.back(), seat.routing);
  }
  return std::make_shared<const capture::Step>(std::move(records));
}

}  // namespace gradparity::run
