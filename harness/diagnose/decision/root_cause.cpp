#include "harness/diagnose/decision/root_cause.h"

#include <algorithm>

#include "harness/diagnose/causes.h"
#include "harness/diagnose/decision/lines.h"
#include "harness/diagnose/decision/order.h"
#include "harness/diagnose/decision/place.h"
#include "harness/diagnose/ledger.h"

namespace gradparity::diagnose::decision {
namespace {

class Inquiry {
 public:
  Inquiry(const Evidence& evidence, const Coverage& coverage) : evidence_(evidence), coverage_(coverage) {
    // What an aborted step lacks, it never got to.
    const Selection gradients = coverage.admitted(evidence, Stage::gradients);
    const auto whole = [](const Comparison* tensor) { return tensor->tensor->layout().complete; };
    has_gradients_ = !evidence.aborted() || (!gradients.empty() && std::ranges::all_of(gradients, whole));
  }

  std::vector<Finding> run() {
    for (const Row& row : order_of_rules()) {
      if (!found_.empty() && row.stage > first_.stage) break;
      for (int time = 0; time < row.times && is_due(row); ++time) {
        const Selection suspects = suspects_of(row.stage, row.about);
        if (row.about == About::doubtful && suspects.empty()) break;
        rules::Answer answer = row.rule({evidence_, row.stage, coverage_.admitted(evidence_, row.stage), suspects});
        if (!answer) break;
        Finding finding = complete(std::move(*answer), evidence_.candidate(), row.stage);
        if (row.claim == Claim::sole) return {std::move(finding)};
        if (found_.empty()) first_ = row;
        named_.insert(finding.tensors.begin(), finding.tensors.end());
        found_.push_back(std::move(finding));
        if (suspects_of(row.stage, row.about).size() == suspects.size()) break;
      }
    }
    return found_;
  }

 private:
  Selection suspects_of(Stage stage, About about) const {
    if (about == About::doubtful) return coverage_.set_aside.contains(stage) ? Selection{} : all_of(evidence_.doubtful);
    Selection suspects = coverage_.suspects(evidence_, stage);
    if (about == About::first) suspects.resize(std::min<std::size_t>(suspects.size(), 1));
    if (about == About::unexplained)
      std::erase_if(suspects, [&](const auto* one) { return named_.contains(one->key); });
    return suspects;
  }

  bool is_due(const Row& row) const {
    if (!has_gradients_ && row.stage >= Stage::loss) return row.when == When::cut_short;
    const std::size_t left = suspects_of(Stage::gradients, About::unexplained).size();
    const bool settled = !found_.empty() && (left == 0 || first_.claim == Claim::certain);
    switch (row.when) {
      case When::unnamed: return found_.empty();
      case When::incomplete: return found_.empty() || left > 0;
      case When::unsettled: return !settled;
      case When::hopeless: return !settled && 2 * left > suspects_of(Stage::gradients, About::differing).size();
      default: return true;
    }
  }

  const Evidence& evidence_;
  const Coverage& coverage_;
  bool has_gradients_ = true;
  std::vector<Finding> found_;
  Row first_{};  // that gave the first finding
  std::set<std::string> named_;
};

}  // namespace

Finding complete(Finding finding, const Step& step, Stage stage) {
  finding.step = step.number();
  finding.stage = stage_name(stage);
  if (finding.help.empty()) finding.help = cause_named(finding.cause).help;
  if (finding.collectives.empty() && !finding.tensors.empty())
    finding.collectives = witnesses_of(step, finding.tensors[0]);
  place_in_model(finding, step);
  point_at_line(finding, step);
  return finding;
}

std::vector<Finding> find_causes(const Evidence& evidence, const Coverage& coverage) {
  return Inquiry(evidence, coverage).run();
}

}  // namespace gradparity::diagnose::decision
