#include "harness/run/capture_policy.h"

#include <malloc.h>

#include "harness/capture/sketch.h"
#include "harness/comm/memory.h"
#include "harness/core/error.h"
#include "harness/run/recording.h"
#include "harness/run/step_spool.h"
#include "reference/checkpoint.h"

namespace gradparity::run {
namespace {

using scenario::Scenario;

// A run that needs more economises even where the machine has the memory, so that most machines choose alike.
constexpr double kComfortable = 4.0 * (1U << 30U);

struct Largest {
  Footprint needs;
  std::string run;
};

class Budget {
 public:
  Budget(const Machine& machine, const cli::EvidenceOptions& evidence, bool saved)
      : machine_(machine), evidence_(evidence), saved_(saved), room_(comm::available_memory()) {}

  const comm::MemoryRoom& room() const { return room_; }
  bool fits(const Largest& largest) const { return largest.needs.memory() <= static_cast<double>(room_.bytes); }

  Largest largest(const reference::Model& model, const Scenario& scenario, const MemoryMode& mode) const {
    Largest found;
    double disk = 0;
    for (const scenario::Layout& layout : scenario.layouts) {
      for (const scenario::Precision& precision : scenario.precisions) {
        const parallel::RunSetup job{model,     scenario,          layout,
                                     precision, machine_.device(), *scenario.capture.activations};
        const Footprint needs =
            footprint_of(job, mode, machine_.threaded() ? 0 : machine_.world().local_processes(), saved_);
        disk = std::max(disk, needs.disk);
        if (needs.memory() > found.needs.memory())
          found = {needs, fmt::format("{} in {}", layout.name(), precision.name)};
      }
    }
    found.needs.disk = disk;
    return found;
  }

  // Whole tensors give way first, and then the truth's precision. The result need not fit.
  MemoryMode choose(const reference::Model& model, const Scenario& scenario) const {
    MemoryMode mode{.sketch = evidence_.sketch, .truth = scenario.capture.truth.value_or(DType::fp64)};
    const Largest full = largest(model, scenario, mode);
    if (fits(full) && (saved_ || full.needs.memory() <= kComfortable)) return mode;
    mode.sketch = !evidence_.whole;

    const auto all = [&](auto test) { return std::ranges::all_of(scenario.precisions, test); };
    if (scenario.capture.truth || !all(scenario::allows_fp32_truth)) return mode;
    const MemoryMode lean{.sketch = mode.sketch, .truth = DType::fp32};
    const Largest exact = largest(model, scenario, mode), rough = largest(model, scenario, lean);
    // For 16 bits it measures as well as fp64 does. For fp32 it measures nothing, and is the last resort.
    const bool as_good =
        all([](const auto& precision) { return size_of(precision.autocast.value_or(precision.compute)) == 2; });
    const bool saves = exact.needs.memory() > std::max(kComfortable, rough.needs.memory());
    return !fits(exact) || (as_good && saves && !saved_) ? lean : mode;
  }

  // Advice leaves room to spare: the estimate is rough, and less may be free by the next try.
  bool fits_well(const reference::Model& model, const Scenario& scenario) const {
    constexpr double kShare = 0.8;
    const Budget tighter(*this, kShare);
    return tighter.fits(tighter.largest(model, scenario, tighter.choose(model, scenario)));
  }

 private:
  Budget(const Budget& whole, double share) : Budget(whole) {
    room_.bytes = static_cast<std::uint64_t>(share * static_cast<double>(room_.bytes));
  }

  const Machine& machine_;
  cli::EvidenceOptions evidence_;
  bool saved_;
  comm::MemoryRoom room_;
};

// The most layers with which the scenario fits; 0 if there is no such number.
Index layers_that_fit(const Budget& budget, const Scenario& scenario) {
  Index low = 0, high = scenario.model.value("layers", 0), found = 0;  // `high` is too many
  Scenario cut = scenario;
  // The sizes alone count, so the weights are not read again.
  if (cut.model.contains("checkpoint"))
    cut.model["checkpoint"] = reference::Checkpoint({cut.model, cut.where()}, {}).config().where();
  while (high - low > 1) {
    const Index layers = cut.model["layers"] = (low + high) / 2;
    try {
      const bool fits = budget.fits_well(*reference::make_model(cut), cut);
      (fits ? low : high) = layers;
      if (fits) found = layers;
    } catch (const InputError&) {
      low = layers;  // too few for a pipeline or a pattern
    }
  }
  return found;
}

// The sharded runs, each as a scenario of its own: those of the most ranks first, and of those the leanest.
std::vector<Scenario> each_run(const Budget& budget, const reference::Model& model, const Scenario& scenario) {
  std::multimap<std::pair<int, double>, Scenario> ordered;
  for (const scenario::Layout& layout : scenario.layouts) {
    for (const scenario::Precision& precision : scenario.precisions) {
      Scenario one = scenario;
      std::tie(one.layouts, one.precisions) = std::pair(std::vector{layout}, std::vector{precision});
      const double bytes = budget.largest(model, one, budget.choose(model, one)).needs.memory();
      if (layout.ranks() > 1) ordered.emplace(std::pair(-layout.ranks(), bytes), std::move(one));
    }
  }
  std::vector<Scenario> runs;
  runs.reserve(ordered.size());
  for (auto& [order, one] : ordered) runs.push_back(std::move(one));
  return runs;
}

std::string flags_of(const Scenario& one) {
  return fmt::format("--layout {} --precision {}", one.layouts[0].name(), one.precisions[0].name);
}

std::string remedy(const Budget& budget, const reference::Model& model, const Scenario& scenario,
                   const Footprint& needs) {
  Strings ways;
  if (const Index layers = layers_that_fit(budget, scenario))
    ways.push_back(
        fmt::format("it fits with {}: give --layers {}, or set model.layers", counted(layers, "layer"), layers));
  const std::vector<Scenario> runs = each_run(budget, model, scenario);
  const auto whole = std::ranges::find_if(runs, [&](const Scenario& one) { return budget.fits_well(model, one); });
  if (whole != runs.end()) ways.push_back("some runs fit as they are, such as " + flags_of(*whole));
  if (const Index layers = ways.empty() && !runs.empty() ? layers_that_fit(budget, runs[0]) : 0)
    ways.push_back(fmt::format("one run fits with fewer layers: give --layers {} {}", layers, flags_of(runs[0])));
  if (needs.activations > needs.weights) {
    ways.emplace_back("shrink data.sequence or data.batch, or raise train.accumulation");
  } else if (ways.empty()) {
    ways.push_back(
        fmt::format("shrink the model's width or the number of replicas, as fewer layers will not do; or, where the "
                    "model does train, {}",
                    kUseCheck));
  }
  return fmt::format("{}", fmt::join(ways, "; or "));
}

void check_disk(const Scenario& scenario, double bytes) {
  if (bytes == 0) return;
  std::error_code error;
  const auto free = static_cast<double>(std::filesystem::space(spool_folder(), error).available);
  if (bytes <= free) return;
  throw InputError(
      "{}: train.steps: {} steps need about {} in {}, which has {} free; set TMPDIR to a larger disk, or take fewer",
      scenario.where(), scenario.train.steps, in_bytes(bytes), spool_folder().string(), in_bytes(free));
}

}  // namespace

capture::Record CapturePolicy::as_evidence(capture::Record record) const {
  if (recorder_grade) record = as_a_recorder_would(std::move(record));
  return mode.sketch ? capture::sketched(std::move(record)) : std::move(record);
}

CapturePolicy choose_policy(const reference::Model& model, const Scenario& scenario, const Machine& machine,
                            const cli::EvidenceOptions& evidence, bool saved) {
  const Budget budget(machine, evidence, saved);
  CapturePolicy policy{budget.choose(model, scenario), evidence.recorder_grade, saved};
  const MemoryMode& mode = policy.mode;
  const Largest largest = budget.largest(model, scenario, mode);
  if (!budget.fits(largest)) {
    throw InputError("{}: {} needs about {} of memory, and {} leaves {}; {}", scenario.where(), largest.run,
                     in_bytes(largest.needs.memory()), budget.room().limit,
                     in_bytes(static_cast<double>(budget.room().bytes)),
                     remedy(budget, model, scenario, largest.needs));
  }
  check_disk(scenario, largest.needs.disk);
  const auto would_take = [&](const MemoryMode& other) {
    return in_bytes(budget.largest(model, scenario, other).needs.memory());
  };
  if (mode.sketch && !evidence.sketch) {
    policy.notes.push_back(
        fmt::format("sketches are judged, since whole captures would take about {}; `run --no-sketch` keeps them whole",
                    would_take({false, mode.truth})));
  }
  if (mode.truth != scenario.capture.truth.value_or(DType::fp64)) {
    policy.notes.push_back(fmt::format("the truth is in fp32, since fp64 would take about {}; capture.truth sets it",
                                       would_take({mode.sketch, DType::fp64})));
  }
  return policy;
}

bool has_room_for_activations(const reference::Model& model, Scenario scenario, const Machine& machine,
                              const cli::EvidenceOptions& evidence) {
  scenario.capture.activations = true;
  std::string fits = machine.leads() && Budget(machine, evidence, false).fits_well(model, scenario) ? "yes" : "";
  machine.world().share(fits);
  return !fits.empty();
}

bool is_large(const reference::Blueprint& blueprint) { return parameter_count(blueprint) >= 2'000'000; }

void keep_heap_tight() {
  // An aligned block does not fit the hole that one of its own size has left, so large ones are mapped apart.
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
  mallopt(M_ARENA_MAX, 1);  // the ranks' threads reuse what the baselines have freed
}

void release_memory() { malloc_trim(0); }

}  // namespace gradparity::run
