#include "harness/run/recording.h"

#include "harness/capture/sketch.h"

namespace gradparity::run {
namespace {

capture::Precision declare(const parallel::RunSetup& job) {
  const scenario::Precision& intended = job.precision;
  const auto& linears = job.model.blueprint().linears();
  capture::Precision declared{
      .compute = intended.compute,
      .reduce = intended.reduce,
      .master = intended.master,
      .accumulate = intended.accumulate,
      .float8 = std::ranges::any_of(linears, [](const auto& item) { return item.second.float8; })};
  if (intended.autocast && narrower(*intended.autocast, intended.compute)) declared.compute = intended.autocast;
  const auto lower_floor = [&](std::optional<DType> type) {
    if (type && narrower(*type, declared.floor.value_or(*declared.compute))) declared.floor = type;
  };
  lower_floor(intended.output);
  for (const scenario::Override& item : intended.overrides) {
    lower_floor(item.output);
    if (item.compute || item.reduce) declared.overrides.push_back({item.module, item.compute, item.reduce});
  }
  return declared;
}

Json describe_optimizer(const scenario::Scenario& scenario) {
  Json settings = scenario::to_json(scenario)["train"]["optimizer"];
  return Json::array(
      {{{"name", name_of(scenario.train.optimizer.kind)}, {"parameters", {"*"}}, {"settings", std::move(settings)}}});
}

std::vector<capture::Entry> entries_of(const std::string& kind, const parallel::Shard& shard,
                                       std::vector<parallel::Located> parts) {
  std::vector<capture::Entry> entries;
  for (parallel::Located& part : parts) {
    entries.push_back({.key = kind + "/" + shard.name(),
                       .stored = stored(part.values),
                       .shape = shard.placement.parameter->shape,
                       .box = std::move(part.box),
                       .flat = part.flat});
  }
  return entries;
}

}  // namespace

capture::Stored stored(const at::Tensor& tensor) {
  const auto held = std::make_shared<const at::Tensor>(tensor.detach().cpu().contiguous());
  return {reference::dtype_of(tensor), tensor.sizes().vec(), static_cast<const std::byte*>(held->const_data_ptr()),
          held};
}

reference::NamedTensors tensors_of(const capture::Safetensors& file) {
  reference::NamedTensors tensors;
  for (const auto& [name, values] : file.tensors) {
    tensors[name] = at::from_blob(
        const_cast<std::byte*>(values.data), values.shape, [owner = values.owner](void*) {},
        reference::scalar_type(values.dtype));
  }
  return tensors;
}

capture::Record blank_record(const parallel::RunSetup& job, int rank, int step) {
  const Mesh mesh = job.layout.mesh();
  capture::Record record{.step = step,
                         .rank = rank,
                         .mesh = mesh,
                         .place = mesh.place_of(rank),
                         .precision = declare(job),
                         .run = fmt::format("{} {} seed {}", job.layout.name(), job.precision.name, job.scenario.seed),
                         .optimizers = describe_optimizer(job.scenario),
                         .source = capture::file_name(step, rank),
                         .last_step = job.scenario.train.steps - 1,
                         .device = job.device.is_cuda() ? "cuda" : "cpu"};
  if (job.scenario.train.max_norm > 0) record.clips = {{.max_norm = job.scenario.train.max_norm}};
  return record;
}

capture::Entry whole_entry(const reference::Record& record) {
  capture::Entry entry = capture::Entry::whole(record.key, stored(record.tensor));
  entry.scale = record.scale;
  return entry;
}

void add_sketched(std::vector<capture::Entry> entries, capture::Record& record) {
  capture::Record made = capture::sketched(capture::Record{.entries = std::move(entries)});
  std::ranges::move(made.entries, std::back_inserter(record.entries));
}

capture::Record as_a_recorder_would(capture::Record record) {
  std::erase_if(record.entries,
                [](const capture::Entry& entry) { return capture::kind(entry.key) == capture::Kind::input_grad; });
  if (!record.collectives) return record;
  for (Collective& call : *record.collectives) {
    // FSDP tells whose gradients it carries, and a call outside the backward pass works on their own storage.
    const bool of_fsdp =
        call.op == "reduce_scatter" || (call.op == "all_reduce" && record.mesh.size({"fsdp"}) > 1 &&
                                        !call.axes.empty() && parallel::without(call.axes, {"ddp", "cp"}).empty());
    if (call.op == "all_gather" || (call.phase == "backward" && !of_fsdp)) call.keys.clear();
  }
  return record;
}

Recorder::Recorder(capture::Record& record, bool sketches)
    : record_(record), sketches_(sketches), contributions_(std::make_shared<capture::ContributionLog>()) {}

void Recorder::finish() { record_.contributions = contributions_->take(); }

void Recorder::on_shard(const std::string& kind, const parallel::Shard& shard, const at::Tensor& values) {
  if (sketches_ && elements(shard.placement.parameter->shape) > capture::kBuckets)
    return add_sketched(entries_of(kind, shard, shard.locate(values.cpu())), record_);
  std::ranges::move(entries_of(kind, shard, shard.locate(values.to(at::kCPU, false, /*copy=*/true))),
                    std::back_inserter(record_.entries));
}

void Recorder::on_contribution(const parallel::Shard& shard, const Contribution& contribution) {
  const at::Tensor values = contribution.values.detach().cpu().contiguous().view(-1);
  std::vector<capture::Entry> blocks = entries_of("grad", shard, shard.locate(values, {0, values.numel()}));
  for (capture::Entry& block : blocks) block.scale = contribution.scale;
  contributions_->add(blocks, contribution.microbatch, contribution.added);
}

void Recorder::on_whole(const reference::Record& record) { record_.entries.push_back(whole_entry(record)); }

void Recorder::on_term(const reference::Record& record) {
  on_whole(record);
  for (const Axis& axis : record_.mesh.axes) {
    if (axis.splits_tokens()) record_.entries.back().partial[axis.name] = capture::Partial::sum;
  }
}

void Recorder::on_activation(const reference::Record& record, Range positions, Index sequence) {
  on_whole(record);
  if (positions.size() == sequence) return;
  record_.entries.back().shape[1] = sequence;
  record_.entries.back().box.offset[1] = positions.begin;
}

}  // namespace gradparity::run
