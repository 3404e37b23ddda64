// From the engine's and the reference's tensors to capture records.
#pragma once

#include "harness/capture/record.h"
#include "harness/parallel/rank.h"

namespace gradparity::capture {
class ContributionLog;
}

namespace gradparity::run {

// The tensor's values on the host, without a copy where they are there already. Nothing may write to them afterwards.
capture::Stored stored(const at::Tensor& tensor);

// Tensors that share the file's values, and keep them alive. The values must be aligned.
reference::NamedTensors tensors_of(const capture::Safetensors& file);

// A record with its header filled in, and no entries.
capture::Record blank_record(const parallel::RunSetup& job, int rank, int step);

capture::Entry whole_entry(const reference::Record& record);

// Adds the entries, with sketches in place of those that are for sketching.
void add_sketched(std::vector<capture::Entry> entries, capture::Record& record);

// The record without what only the engine can know: the gradients of modules' inputs, and whose values DDP's buckets
// and the all-gathers carry.
capture::Record as_a_recorder_would(capture::Record record);

// Writes what one rank shows of one step into a record.
class Recorder final : public parallel::Observer {
 public:
  // With `sketches`, a shard is sketched as it is shown, and never copied.
  explicit Recorder(capture::Record& record, bool sketches = false);

  // Call when the step has ended, to add the contributions.
  void finish();

  void on_shard(const std::string& kind, const parallel::Shard& shard, const at::Tensor& values) override;
  void on_whole(const reference::Record& record) override;
  void on_term(const reference::Record& record) override;
  void on_activation(const reference::Record& record, Range positions, Index sequence) override;
  void on_contribution(const parallel::Shard& shard, const Contribution& contribution) override;
  void on_term_weights(const std::vector<double>& by_microbatch) override { record_.term_weights = by_microbatch; }
  void on_routing(const reference::NamedTensors& chosen) override { routing_ = chosen; }

  const reference::NamedTensors& routing() const { return routing_; }

 private:
  capture::Record& record_;
  bool sketches_;
  std::shared_ptr<capture::ContributionLog> contributions_;
  reference::NamedTensors routing_;
};

}  // namespace gradparity::run
