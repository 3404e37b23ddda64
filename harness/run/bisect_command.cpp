#include "harness/bisect/search.h"
#include "harness/run/capture_policy.h"
#include "harness/run/commands.h"
#include "harness/run/layout_runner.h"
#include "harness/run/reporter.h"

namespace gradparity::run {
namespace {

report::CaseSize measure(const Json& json) {
  const scenario::Scenario scenario = scenario::parse_scenario(json);
  const auto model = reference::make_model(scenario);
  const reference::Blueprint& blueprint = model->blueprint();
  // A checkpoint has no "dim" among its options; its first parameter is an embedding.
  const Index width = blueprint.options.value("dim", blueprint.parameters().at(0).shape.back());
  return {.ranks = scenario.layouts.at(0).ranks(),
          .layers = std::ssize(blueprint.blocks),
          .steps = scenario.train.steps,
          .rows = scenario.data.batch,
          .features = width,
          .parameters = parameter_count(blueprint)};
}

// The leader searches, and sends each case that is worth running to the other processes. No bytes means the end.
void send(const Machine& machine, std::string bytes) { machine.world().share(bytes); }

void follow(const Machine& machine) {
  for (std::string bytes; machine.world().share(bytes), !bytes.empty(); bytes.clear()) {
    LayoutRunner(scenario::parse_scenario(parse_json(bytes, "the leader's case")), machine).run_all();
  }
}

// Sets `broken` if an error leaves the other processes in the middle of a run.
report::Report lead(const Machine& machine, const Json& candidate, bool& broken) {
  LayoutRunner runner(scenario::parse_scenario(candidate), machine);
  const scenario::Scenario& scenario = runner.scenario();
  if (const auto obstacle = runner.obstacle(scenario.layouts.at(0), scenario.precisions.at(0), scenario.faults)) {
    return {.runs = {{.judgement = diagnose::Judgement::without_verdict({diagnose::Reason::not_run, *obstacle}),
                      .refused = true}}};
  }
  try {
    send(machine, dump(candidate));
    return runner.run_all();
  } catch (const std::exception& error) {
    broken = !machine.threaded();
    throw Unavailable("{}", without_trace(error.what()));
  }
}

report::Report plan_search(scenario::Scenario scenario, const Machine& machine, const cli::BisectOptions& options) {
  const report::Targets targets = bisect::check_files(options.out, options.outputs);
  const LayoutRunner runner(std::move(scenario), machine);
  spare_inputs(targets, runner.scenario());
  return runner.plan();
}

}  // namespace

int bisect_command(const cli::BisectOptions& options) {
  bool broken = false;
  const bisect::Control control{options.budget, [&] { return broken; }, bisect::print_progress};
  Reporter reporter(options.outputs, false);
  const Machine machine(options.launch, [&](const comm::Failure& failure) { return reporter.end_early(failure); });
  scenario::Scenario scenario = machine.read_scenario(options.scenario);
  if (!machine.leads()) {
    follow(machine);
    return kParity;  // finish_job gives it the leader's code
  }
  report::Report plan = plan_search(std::move(scenario), machine, options);
  plan.command = options.command;
  reporter.begin(plan);

  const auto signed_off = [&](report::Report report) {
    report.name = plan.name;
    report.command = plan.command;
    machine.describe(report);
    return report;
  };
  // A signal or a frozen rank ends the process from another thread, so the best case is always on disk already.
  const auto keep = [&](const report::Report& so_far) {
    report::Report report = signed_off(so_far);
    std::error_code error;
    if (!std::filesystem::is_other(options.out, error)) bisect::write_smallest(report, options.out);
    reporter.begin(std::move(report));
  };
  bisect::Subject subject{plan.scenario, [&](const Json& one) { return lead(machine, one, broken); }, measure, keep};
  // The smallest case may be written to another folder.
  for (const char* field : {"/model/checkpoint", "/data/file"}) {
    const Json::json_pointer pointer(field);
    if (const Path path = subject.scenario.value(pointer, ""); std::filesystem::exists(path))  // and no hub id
      subject.scenario[pointer] = std::filesystem::absolute(path).lexically_normal().string();
  }
  const report::Report report = signed_off(bisect::bisect_scenario(subject, control));
  if (!broken) send(machine, "");
  return bisect::conclude(report, options.out, [&](const report::Report& whole) { reporter.publish(whole); });
}

}  // namespace gradparity::run
