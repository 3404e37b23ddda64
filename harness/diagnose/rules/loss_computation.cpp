// The model's output matches, and the loss or its gradient does not: the fault is in the code between the two.

#include <algorithm>

#include "harness/diagnose/rules/rule.h"
#include "harness/diagnose/trace.h"

namespace gradparity::diagnose::rules {
namespace {

const Comparison* of_model(const Activations& stage, Kind kind) {
  const auto found = std::ranges::find(stage.tensors, key_of(kind, capture::kWholeModel), &Comparison::key);
  return found == stage.tensors.end() || !stage.in_order ? nullptr : &*found;
}

// Ranks that share a loss, and compute it from the same output, agree to the last bits.
AxisNames axes_with_own_losses(const Evidence& evidence, const Comparison& output) {
  const auto& loss = evidence.loss.loss;
  if (!loss) return {};
  const double stored = margin::kMeanRoundings * unit_roundoff(evidence.candidate().dtype(loss->key));
  const double alike = output.spread > 0 ? loss->allowed_spread : (stored + margin::kSameNumber) * loss->observed.size;
  return disagreeing_axes(*loss->tensor, evidence.candidate(), alike);
}

// A loss may use what was reduced before the forward pass, such as a count or a mean.
void add_calls(const Step& step, Finding& finding) {
  constexpr std::size_t kMostLines = 32;
  for (const char* phase : {"loss", "before"}) {
    for (const capture::Record& record : step.records()) {
      for (const Collective& call : record.collectives.value_or(std::vector<Collective>{})) {
        if (call.phase != phase || call.op == "barrier" || call.microbatch > 0) continue;
        add_witness(finding.collectives, record.rank, call);
        if (finding.collectives.size() > kMostLines) finding.collectives.pop_back();
      }
    }
  }
  if (finding.collectives.empty() && step.first().collectives) {
    finding.notes.emplace_back("no collective comes before the forward pass, or between the output and the loss");
  }
}

}  // namespace

Answer loss_computation(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Comparison *output = of_model(evidence.forward, Kind::activation),
                   *gradient = of_model(evidence.backward, Kind::activation_grad);
  const bool loss_differs = evidence.loss.differs(), gradient_differs = gradient != nullptr && !gradient->ok;
  if (output == nullptr || !output->ok || output->negligible() || evidence.overflowed()) return std::nullopt;
  // In 16 bits both can be within their bounds, and the weights' gradients not.
  const AxisNames axes = axes_with_own_losses(evidence, *output);
  if (!loss_differs && !gradient_differs && (axes.empty() || failing(evidence.gradients).empty())) return std::nullopt;

  Finding finding{.cause = Cause::loss_computation, .tensors = {key_of(Kind::loss)}};
  finding.message =
      fmt::format("the model's output matches, and {} not", !gradient_differs ? "the loss does"
                                                            : loss_differs    ? "the loss and its gradient do"
                                                                              : "the loss's gradient does");
  if (loss_differs) {
    const Comparison& loss = *evidence.loss.loss;
    finding.notes.push_back(fmt::format("the loss is {:.7g}, and the reference's is {:.7g} ({})",
                                        *evidence.loss.combined, *evidence.loss.expected, against_bound(loss)));
    finding.evidence = {{"error", loss.error()}, {"bound", loss.bound()}};
  }
  if (gradient_differs) {
    finding.notes.push_back(fmt::format("the output's gradient differs ({})", against_bound(*gradient)));
    finding.evidence = {{"error", gradient->error()}, {"bound", gradient->bound()}};
  }
  if (evidence.is_joined_besides()) {
    finding.notes.emplace_back(
        "it matched while each rank's rows were taken separately, so it depends on how the batch is split");
  } else if (failing(evidence.gradients).empty() && !gradient_differs) {
    finding.message = "the gradients agree, and only the loss's value differs";
    finding.notes.emplace_back("the weights' gradients are within their bounds, so only the logged value may be wrong");
  }
  if (!axes.empty()) {
    finding.axis = axes[0];
    finding.notes.push_back(
        fmt::format("the ranks of {} should have one loss, and have different ones", name_axes(axes)));
  }
  add_calls(evidence.candidate(), finding);
  return finding;
}

}  // namespace gradparity::diagnose::rules
