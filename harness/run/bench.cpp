#include "harness/run/bench.h"

#include <c10/core/DeviceGuard.h>
#include <mutex>

#include "harness/capture/sketch.h"
#include "harness/diagnose/decision/sweep.h"
#include "harness/diagnose/judge.h"
#include "harness/faults/catalogue.h"
#include "harness/run/footprint.h"
#include "harness/run/inputs.h"
#include "harness/run/outcome.h"
#include "harness/run/recording.h"
#include "harness/scenario/defaults.h"
#include "reference/step.h"

namespace gradparity::run {
namespace {

using scenario::Layout;
using scenario::Precision;

// From this many parameters on, kernels use several cores, and module outputs are captured only when asked for.
constexpr Index kLargeModel = 2'000'000;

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
  reference::NamedTensors tensors;
  for (const auto& [name, values] : capture::parse_safetensors(bytes, nullptr, source).tensors)
    tensors[name] = tensor_of(values).clone();
  return tensors;
}

void share_weights(comm::World& world, reference::NamedTensors& weights) {
  std::string bytes = world.process() == 0 ? to_bytes(weights) : "";
  world.share(bytes);
  if (world.process() > 0) weights = from_bytes(bytes, "weights");
}

std::string run_name(const Layout& layout, const Precision& precision) { return layout.name() + "-" + precision.name; }

// Checked again, since another program may have recorded there since the sweep began.
void save(const capture::Capture& capture, const Path& folder) {
  check_own_capture(folder);
  capture.write(folder);
}

// A pass on `single` alone would say nothing about sharding, so that is never the default.
std::vector<Layout> choose_layouts(const scenario::Scenario& scenario, const reference::Blueprint& blueprint,
                                   const Machine& machine) {
  const int ranks = machine.threaded() ? scenario::kDefaultRanks : machine.world().processes();
  if (ranks == 1) {
    throw InputError(
        "{}: layouts: none is named, and 1 process can run no sharded one; use mpirun -n {}, run on threads with "
        "--backend threads, or ask for --layout single",
        scenario.where(), scenario::kDefaultRanks);
  }
  const auto layouts = scenario::fit_default_layouts(ranks, [&](const Layout& layout) {
    return scenario.batch_fits(layout) && !blueprint.obstacle(layout, scenario.data);
  });
  if (layouts.size() > 1) return layouts;
  throw InputError(
      "{}: layouts: none is named, and no sharded one of up to {} ranks fits this model and a data.batch of {}; make "
      "data.batch a multiple of {} or leave it out, or name the layouts",
      scenario.where(), ranks, scenario.data.batch, ranks * scenario.train.accumulation);
}

}  // namespace

Bench::Bench(scenario::Scenario scenario, const Machine& machine, cli::EvidenceOptions evidence)
    : scenario_(std::move(scenario)),
      machine_(machine),
      evidence_(evidence),
      model_(reference::make_model(scenario_)),
      large_(parameter_count(model_->blueprint()) >= kLargeModel) {
  const reference::Blueprint& blueprint = model_->blueprint();
  const int processes = machine.world().processes();
  if (scenario_.layouts.empty()) scenario_.layouts = choose_layouts(scenario_, blueprint, machine);
  for (const Layout& layout : scenario_.layouts) {
    if (machine.threaded() || layout.ranks() <= processes) continue;
    throw InputError(
        "{}: layouts: {} needs {} ranks, and {} started; use mpirun -n {}, or run without mpirun on threads",
        scenario_.where(), layout.name(), layout.ranks(),
        processes == 1 ? "1 process was" : fmt::format("{} processes were", processes), layout.ranks());
  }
  scenario_.model = blueprint.options;
  scenario_.capture.activations = scenario_.capture.activations.value_or(!large_);
  faults::check_faults(scenario_, blueprint);
  if (machine.leads()) check_room();
}

void Bench::check_room() const {
  std::optional<parallel::Job> largest;
  double most = -1;
  for (const Layout& layout : scenario_.layouts) {
    for (const Precision& precision : scenario_.precisions) {
      const double bytes = footprint(job(layout, precision), !machine_.threaded(), evidence_.sketch);
      if (bytes > most) largest.emplace(job(layout, precision));
      most = std::max(most, bytes);
    }
  }
  if (largest) check_footprint(*largest, !machine_.threaded(), evidence_.sketch);
}

parallel::Job Bench::job(const Layout& layout, const Precision& precision) const {
  return {*model_, scenario_, layout, precision, machine_.device(), *scenario_.capture.activations};
}

capture::Record Bench::as_evidence(capture::Record record) const {
  if (evidence_.recorder_grade) record = as_a_recorder_would(std::move(record));
  return evidence_.sketch ? capture::sketched(std::move(record)) : std::move(record);
}

Path Bench::folder_of(const std::string& name) const { return captures_ / name; }

std::string Bench::baseline_name(const char* which, const Layout& layout, const Precision& precision) const {
  if (routes()) return fmt::format("{}-{}", which, run_name(layout, precision));
  return which == std::string_view("truth") ? which : fmt::format("{}-{}", which, precision.name);
}

std::vector<Path> Bench::capture_folders() const {
  if (captures_.empty()) return {};
  std::vector<Path> folders;
  for (const Precision& precision : scenario_.precisions) {
    for (const Layout& layout : scenario_.layouts) {
      for (const std::string& name : {baseline_name("truth", layout, precision),
                                      baseline_name("reference", layout, precision), run_name(layout, precision)}) {
        if (std::ranges::count(folders, folder_of(name)) == 0) folders.push_back(folder_of(name));
      }
    }
  }
  return folders;
}

void Bench::keep_captures_in(const Path& folder) {
  captures_ = folder;
  if (!machine_.leads()) return;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error)
    throw InputError("--capture {}: {}; choose a folder that can be written", folder.string(), error.message());
  check_writable(folder / "capture");
  for (const Path& each : capture_folders()) check_own_capture(each);
}

std::optional<std::string> Bench::obstacle(const Layout& layout, const Precision& precision,
                                           const std::vector<scenario::Fault>& faults) const {
  return faults::obstacle(faults, job(layout, precision));
}

report::Report Bench::plan() const {
  report::Report report{.name = scenario_.name, .scenario = scenario::to_json(scenario_), .notes = model_->notes()};
  machine_.describe(report);
  for (const Layout& layout : scenario_.layouts) {
    for (const Precision& precision : scenario_.precisions) {
      const auto refusal = obstacle(layout, precision, scenario_.faults);
      report.runs.push_back({.layout = layout.name(),
                             .precision = precision.name,
                             .judgement = {.reason = refusal.value_or("it has not run"), .mesh = layout.mesh()},
                             .refused = refusal.has_value()});
    }
  }
  if (std::ranges::all_of(report.runs, &report::Run::refused)) {
    const report::Run& last = report.runs.back();
    throw InputError("{}: faults: under {} in {}, {}; choose a layout, precision or model that has that",
                     scenario_.where(), last.layout, last.precision, last.judgement.reason);
  }
  return report;
}

// Note [Common weights]
// Adam turns a rounding error in a tiny gradient into a whole step, so runs that are all correct drift apart, and the
// bounds of later steps would have to allow for it. Instead every run starts each step from the truth's weights,
// rounded to fp32. Optimizer state is never touched, so a fault in it still shows.
capture::Capture Bench::run_unsharded(const Precision& precision, bool is_truth,
                                      const std::vector<reference::NamedTensors>& routing) {
  machine_.use_cores(1, large_);
  const c10::DeviceGuard on_device(machine_.device());
  reference::PlainStep plain(*model_, scenario_, precision, machine_.device(), *scenario_.capture.activations);
  const bool serves_as_reference = std::ranges::count(scenario_.precisions, precision) > 0;
  std::vector<capture::Record> records;
  for (int step = 0; step < scenario_.train.steps; ++step) {
    if (is_truth && step > 0 && scenario_.train.common_weights) {
      for (const auto& [name, weight] : plain.weights()) {
        if (model_->blueprint().parameter(name).trainable) common_[step][name] = weight.to(at::kCPU, at::kFloat);
      }
    }
    plain.load_weights(common_[step]);
    if (!routing.empty()) plain.pin(routing[step]);
    const reference::StepResult result = plain.step(step);
    capture::Record& record = records.emplace_back(blank_record(job({}, precision), 0, step));
    record.skipped = result.skipped;
    record.routing = result.flips;
    for (const reference::Record& tensor : result.records) {
      // The judge has no use for a truth's clipped gradients, which are a quarter of its size.
      if (!serves_as_reference && captures_.empty() && tensor.key.starts_with("clipped/")) continue;
      record.entries.push_back(whole_entry(tensor));
    }
    record = as_evidence(std::move(record));
  }
  return capture::Capture::of(std::move(records));
}

void Bench::prepare_baselines(const Precision& precision) {
  const Precision exact = Precision::of(DType::fp64);
  common_.resize(scenario_.train.steps);
  if (evidence_.no_reference) return;
  if (!std::exchange(prepared_, true)) {
    if (machine_.leads()) truth_ = run_unsharded(exact, true);
    if (truth_ && !captures_.empty() && !routes()) save(*truth_, folder_of("truth"));
    for (std::size_t step = 1; step < common_.size() && !machine_.threaded(); ++step)
      share_weights(machine_.world(), common_[step]);
  }
  if (reference_precision_ == precision || routes()) return;
  reference_.reset();
  if (machine_.leads()) reference_ = precision == exact ? *truth_ : run_unsharded(precision, false);
  if (reference_ && !captures_.empty()) save(*reference_, folder_of("reference-" + precision.name));
  reference_precision_ = precision;
}

// Rounding decides between experts that nearly tie, so each run has baselines of its own, which take its choices.
void Bench::replay_routing(const Precision& precision, const Sharded& sharded) {
  const Precision exact = Precision::of(DType::fp64);
  truth_.reset();
  reference_.reset();
  truth_ = run_unsharded(exact, false, sharded.routing);
  reference_ = precision == exact ? *truth_ : run_unsharded(precision, false, sharded.routing);
}

Bench::Sharded Bench::run_sharded(const parallel::Job& job, const std::vector<scenario::Fault>& faults) const {
  const int ranks = job.layout.ranks();
  std::vector<std::vector<capture::Record>> records(ranks);
  Sharded result{.bytes = {name_of(scenario_.train.optimizer.kind), Shape(ranks), Shape(ranks)}};
  result.routing.resize(scenario_.train.steps);
  std::mutex routing;
  // The others wait here while the leader runs the reference or judges, so that the run's clock starts for all at once.
  std::string go;
  machine_.world().share(go);
  result.failure = machine_.world().run(job.layout.mesh(), [&](comm::Communicator& communicator) {
    machine_.use_cores(ranks, large_);
    const c10::DeviceGuard on_device(machine_.device());
    const int index = communicator.rank();
    int step = 0;
    const parallel::Seams seams = faults::attach(faults, job, index, step);
    parallel::Rank rank(job, communicator, seams);
    for (; step < scenario_.train.steps; ++step) {
      rank.load_weights(common_[step]);
      capture::Record record = blank_record(job, index, step);
      Recorder recorder(record);
      record.skipped = !rank.step(step, recorder);
      record.collectives = communicator.take_ledger();
      recorder.finish();
      records[index].push_back(as_evidence(std::move(record)));
      const std::scoped_lock lock(routing);
      reference::join_choices(result.routing[step], recorder.routing());
    }
    result.bytes.by_rank[index] = rank.optimizer().bytes();
    result.bytes.adamw_by_rank[index] = rank.optimizer().adamw_bytes();
  });
  for (auto& own : records) std::ranges::move(own, std::back_inserter(result.records));
  if (!machine_.threaded()) gather(result);
  return result;
}

// Ranks on other nodes share no files with the leader, so their records travel as the bytes of those files.
void Bench::gather(Sharded& result) const {
  const int process = machine_.world().process();
  std::string bytes;
  if (process > 0 && process < std::ssize(result.bytes.by_rank)) {
    append_part(bytes, dump({result.bytes.by_rank[process], result.bytes.adamw_by_rank[process]}));
    for (const reference::NamedTensors& chosen : result.routing) append_part(bytes, to_bytes(chosen));
    for (capture::Record& record : result.records)
      append_part(bytes, capture::serialize(to_safetensors(std::exchange(record, {}))));
  }
  std::vector<std::string> all = machine_.world().collect(std::move(bytes));
  for (std::size_t rank = 1; rank < std::min(all.size(), result.bytes.by_rank.size()); ++rank) {
    const auto owner = std::make_shared<const std::string>(std::move(all[rank]));
    const std::string source = fmt::format("rank {}", rank);
    const auto parts = parts_of(*owner);
    const Json counts = parse_json(parts.at(0), source);
    result.bytes.by_rank[rank] = counts[0];
    result.bytes.adamw_by_rank[rank] = counts[1];
    for (std::size_t step = 0; step < result.routing.size(); ++step)
      reference::join_choices(result.routing[step], from_bytes(parts.at(1 + step), source));
    for (std::size_t i = 1 + result.routing.size(); i < parts.size(); ++i) {
      result.records.push_back(read_record(capture::parse_safetensors(parts[i], owner, source), source));
    }
  }
}

report::Run Bench::run(const Layout& layout, const Precision& precision, const std::vector<scenario::Fault>& faults) {
  prepare_baselines(precision);
  Sharded sharded = run_sharded(job(layout, precision), faults);
  report::Run result{.layout = layout.name(), .precision = precision.name};
  if (!machine_.leads()) return result;

  // The steps that every rank finished are judged even if a later one failed: they may hold the root cause.
  std::vector<int> finished(scenario_.train.steps);
  for (const capture::Record& record : sharded.records) ++finished[record.step];
  std::erase_if(sharded.records, [&](const capture::Record& record) { return finished[record.step] < layout.ranks(); });
  const auto candidate = capture::Capture::of(std::move(sharded.records));
  if (!candidate.steps().empty()) {
    if (routes() && !evidence_.no_reference) replay_routing(precision, sharded);
    result.judgement = evidence_.no_reference ? diagnose::judge_alone(candidate)
                                              : diagnose::judge(*reference_, candidate, {.truth = &*truth_});
  }
  if (sharded.failure) {
    add_failure(*sharded.failure, std::ssize(candidate.steps()), layout.mesh(), result.judgement);
  } else {
    result.optimizer_bytes = std::move(sharded.bytes);
  }

  if (!captures_.empty() && !candidate.steps().empty()) {
    result.captures = {{"truth", folder_of(baseline_name("truth", layout, precision))},
                       {"reference", folder_of(baseline_name("reference", layout, precision))},
                       {"candidate", folder_of(run_name(layout, precision))}};
    save(candidate, result.captures["candidate"]);
    if (routes() && reference_) {
      save(*truth_, result.captures["truth"]);
      save(*reference_, result.captures["reference"]);
    }
  }
  return result;
}

report::Report Bench::run_all(const std::function<void(std::size_t)>& before,
                              const std::function<void(std::size_t, report::Run&)>& after) {
  report::Report report = plan();
  const std::size_t precisions = scenario_.precisions.size();
  for (std::size_t p = 0; p < precisions; ++p) {
    for (std::size_t index = p; index < report.runs.size(); index += precisions) {
      if (report.runs[index].refused) continue;
      if (before) before(index);
      report.runs[index] = run(scenario_.layouts[index / precisions], scenario_.precisions[p], scenario_.faults);
      if (after) after(index, report.runs[index]);
    }
  }
  report.verdict = diagnose::decision::overall_verdict(report.runs);
  std::ranges::move(diagnose::decision::blame_axes(report.runs), std::back_inserter(report.notes));
  return report;
}

}  // namespace gradparity::run
