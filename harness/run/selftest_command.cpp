#include "harness/faults/catalogue.h"
#include "harness/report/progress.h"
#include "harness/report/terminal.h"
#include "harness/run/commands.h"
#include "harness/run/layout_runner.h"
#include "harness/run/reporter.h"

namespace gradparity::run {
namespace {

// Nothing went wrong, but a pass would claim more than was seen.
bool is_withheld(const diagnose::Judgement& judgement) {
  using enum diagnose::Reason;
  const std::array reasons{tolerance_too_wide, may_be_rounding, loss_scaler_skips, read_after_clip};
  return std::ranges::any_of(reasons, [&](diagnose::Reason reason) { return judgement.reason_code == reason; });
}

using diagnose::Verdict;

struct Tally {
  Index faulty = 0, caught = 0, named = 0, correct = 0, flagged = 0;
  Index unseen = 0;  // faults that need the reference which this mode lacks
};

std::string describe_miss(const report::Run& run) {
  const auto& findings = run.judgement.findings;
  const std::string what = findings.empty() ? report::status_of(run) + " " + run.judgement.reason
                                            : findings[0].cause.name() + ": " + findings[0].message;
  return report::wrap("    ", fmt::format("{} {}: {}", run.layout, run.precision, what), 6);
}

// Under mpirun, the layouts that fit.
Json fit_to(const Machine& machine, Json scenario) {
  auto& layouts = scenario["layouts"].get_ref<Json::array_t&>();
  std::erase_if(layouts, [&](const Json& layout) {
    return !machine.threaded() &&
           scenario::Layout::parse(layout.get<std::string>()).ranks() > machine.world().processes();
  });
  return scenario;
}

// Faults with the same example share its reference runs and their correct twins.
void try_faults(const Machine& machine, const std::vector<const faults::Fault*>& group,
                const cli::SelftestOptions& options, Tally& total, report::Progress& progress) {
  LayoutRunner runner(scenario::parse_scenario(fit_to(machine, scenario_for(*group[0])), {}, {.seed = options.seed}),
                      machine, options.evidence);
  std::map<const faults::Fault*, std::pair<Tally, std::string>> results;
  std::string alarms;
  for (const scenario::Precision& precision : runner.scenario().precisions) {
    progress.next(
        fmt::format("{} in {}", group.size() == 1 ? group[0]->name : counted(group.size(), "fault"), precision.name));
    for (const scenario::Layout& layout : runner.scenario().layouts) {
      bool any = false;
      for (const faults::Fault* fault : group) {
        const std::vector<scenario::Fault> attached{{fault->name}};
        if (runner.obstacle(layout, precision, attached)) continue;
        any = true;
        const report::Run run = runner.run(layout, precision, attached);
        auto& [tally, misses] = results[fault];
        const bool caught = run.judgement.verdict == Verdict::fail,
                   named = caught && run.judgement.findings[0].cause == fault->cause;
        ++tally.faulty;
        tally.caught += caught ? 1 : 0;
        tally.named += named ? 1 : 0;
        if (!named) misses += describe_miss(run);
      }
      if (!any) continue;
      const report::Run twin = runner.run(layout, precision, {});
      ++total.correct;
      if (twin.judgement.verdict == Verdict::pass) continue;
      ++total.flagged;
      alarms += "false alarm\n" + describe_miss(twin);
    }
  }
  progress.clear();
  for (const faults::Fault* fault : group) {
    const auto& [tally, misses] = results[fault];
    const std::string line =
        fmt::format("{:<28}{:<21}{:>2} of {:>2} named", fault->name, fault->cause.name(), tally.named, tally.faulty);
    const std::string why = options.evidence.no_reference ? why_it_needs_a_reference(*fault) : "";
    if (!why.empty()) {
      ++total.unseen;
      if (machine.leads())
        report::print(fmt::format("{}, {} caught\n    needs a reference: {}\n", line, tally.caught, why));
      continue;
    }
    // A fault that ran nowhere has proved nothing, unless mpirun has too few ranks for it.
    total.faulty += tally.faulty == 0 && machine.threaded() ? 1 : tally.faulty;
    total.caught += tally.caught;
    total.named += tally.named;
    if (machine.leads()) report::print(line + "\n" + misses);
  }
  if (machine.leads()) report::print(alarms);
}

int test_catalogue(const Machine& machine, const cli::SelftestOptions& options) {
  std::vector<const faults::Fault*> chosen;
  for (const std::string& name : options.faults) {
    chosen.push_back(&faults::fault_named(name, "--fault"));
    if (chosen.back()->cause.empty())
      throw InputError("--fault {}: a crash or a hang has no cause to name; give it to `gradparity run`", name);
  }
  for (const faults::Fault& fault : faults::catalogue()) {
    if (options.faults.empty() && !fault.cause.empty()) chosen.push_back(&fault);
  }
  std::map<std::string, std::vector<const faults::Fault*>, std::greater<>> by_example;
  for (const faults::Fault* fault : chosen) by_example[fault->example].push_back(fault);

  Tally total;
  report::Progress progress(by_example.size() * scenario_for(*chosen[0])["precisions"].size(), machine.leads());
  for (const auto& [example, group] : by_example) try_faults(machine, group, options, total, progress);
  if (!machine.leads()) return kParity;
  report::print(fmt::format("\n{}: caught {}/{}, named {}/{}, falsely flagged {}/{}\n",
                            counted(std::ssize(chosen) - total.unseen, "fault"), total.caught, total.faulty,
                            total.named, total.faulty, total.flagged, total.correct));
  if (total.unseen > 0)
    report::print(fmt::format("left out of that: {} that only a reference can name\n", counted(total.unseen, "fault")));
  if (total.faulty == 0 && total.flagged == 0) return kNoVerdict;
  return total.named == total.faulty && total.flagged == 0 ? kParity : kDivergence;
}

int test_random(const Machine& machine, const cli::SelftestOptions& options) {
  Tally total;
  Index undecided = 0, withheld = 0;
  double closest = 0;
  std::string closest_name;
  report::Progress progress(options.random, machine.leads());
  for (Index seed = options.seed; seed < options.seed + options.random; ++seed) {
    progress.next(fmt::format("seed {}", seed));
    const Json scenario = fit_to(machine, random_scenario(seed));
    if (scenario["layouts"].empty()) continue;
    const report::Run run =
        LayoutRunner(scenario::parse_scenario(scenario), machine, options.evidence).run_all().runs[0];
    ++total.correct;
    if (run.judgement.verdict != Verdict::pass && machine.leads()) {
      const bool alarm = run.judgement.verdict == Verdict::fail;
      ++(alarm ? total.flagged : undecided);
      withheld += is_withheld(run.judgement) ? 1 : 0;
      progress.clear();
      report::print(fmt::format("{}, seed {}\n{}    {}\n", alarm ? "false alarm" : "no verdict", seed,
                                describe_miss(run), dump(scenario)));
      continue;
    }
    for (const diagnose::TensorResult& tensor : run.judgement.tensors) {
      if (!(tensor.error > closest * tensor.bound) || tensor.key.starts_with("param/")) continue;
      closest = tensor.error / tensor.bound;
      closest_name = fmt::format("{}, seed {}", tensor.key, seed);
    }
  }
  progress.clear();
  if (!machine.leads()) return kParity;
  report::print(fmt::format("{}: falsely flagged {}/{}, no verdict {}\n", counted(total.correct, "correct scenario"),
                            total.flagged, total.correct, undecided));
  if (closest > 0) report::print(fmt::format("nearest to its bound: {:.0f}% ({})\n", 100 * closest, closest_name));
  // Withholding a pass from a scenario that shows too little is right, so long as others pass.
  return total.flagged > 0 ? kDivergence : undecided == total.correct || undecided > withheld ? kNoVerdict : kParity;
}

}  // namespace

int selftest_command(const cli::SelftestOptions& options) {
  Reporter reporter({}, false);
  const Machine machine(options.launch, [&](const comm::Failure& failure) { return reporter.end_early(failure); });
  return options.random > 0 ? test_random(machine, options) : test_catalogue(machine, options);
}

}  // namespace gradparity::run
