#include "harness/diagnose/decision/root_cause.h"

#include <algorithm>

#include "harness/diagnose/causes.h"
#include "harness/diagnose/decision/order.h"
#include "harness/diagnose/trace.h"

namespace gradparity::diagnose::decision {
namespace {

struct Found {
  Finding finding;
  const Row* row = nullptr;
  bool is_telling = true;  // it names a gradient that is too large to fit a hypothesis by chance

  std::pair<Stage, Strength> precedence() const { return precedence_of(finding, row->strength); }
};

bool is_telling(const SumCheck* check) { return check->elements() >= margin::kLeastTelling; }

// The balance's rules name the largest gradient first, and reports keep to the order of the step.
void put_in_step_order(Strings& keys, const Step& step) {
  std::set<std::string> left(keys.begin(), keys.end());
  keys.clear();
  for (const Strings* all : {&step.keys(Kind::grad), &step.contributed()})
    std::ranges::copy_if(*all, std::back_inserter(keys), [&](const std::string& key) { return left.erase(key) > 0; });
}

// One group, on one step.
class GroupRun {
 public:
  GroupRun(const Evidence& evidence, const Coverage& coverage, const Replicas& replicas)
      : evidence_(evidence), coverage_(coverage), replicas_(replicas) {}

  std::vector<Found> run(const std::vector<Row>& rows) {
    for (const Row& row : rows) {
      if (!found_.empty() && row.stage > found_[0].row->stage) break;
      for (int time = 0; time < row.times && is_due(row); ++time) {
        const Selection suspects = suspects_of(row.stage, row.about);
        const SumChecks unbalanced = row.claim == Claim::by_size ? unexplained_sums() : SumChecks{};
        if ((row.about == About::doubtful && suspects.empty()) || (row.claim == Claim::by_size && unbalanced.empty()))
          break;
        rules::Answer answer =
            row.rule({evidence_, row.stage, coverage_.admitted(evidence_, row.stage), suspects, unbalanced, replicas_});
        if (!answer) break;
        if (row.claim == Claim::sole) found_.clear();
        add(std::move(*answer), row, unbalanced);
        if (row.claim == Claim::sole) return found_;
        if (suspects_of(row.stage, row.about).size() == suspects.size()) break;
      }
    }
    if (!found_.empty() && found_[0].row->claim == Claim::by_size) order_by_size();
    return found_;
  }

 private:
  void add(Finding finding, const Row& row, const SumChecks& unbalanced) {
    const Stage stage = finding.stage.known().value_or(row.stage);
    named_.insert(finding.tensors.begin(), finding.tensors.end());
    if (stage == Stage::balance) put_in_step_order(finding.tensors, evidence_.candidate());
    const auto tells = [&](const SumCheck* check) { return named_.contains(check->key) && is_telling(check); };
    found_.push_back(
        {complete(std::move(finding), evidence_.candidate(), stage), &row, std::ranges::any_of(unbalanced, tells)});
  }

  // Small gradients follow from the cause that the others show.
  void order_by_size() {
    std::ranges::stable_sort(found_, std::greater{},
                             [](const Found& one) { return std::pair(one.is_telling, one.finding.tensors.size()); });
    found_.erase(std::ranges::find(found_.begin() + 1, found_.end(), false, &Found::is_telling), found_.end());
  }

  Selection suspects_of(Stage stage, About about) const {
    if (about == About::doubtful) return coverage_.set_aside.contains(stage) ? Selection{} : all_of(evidence_.doubtful);
    Selection suspects = coverage_.suspects(evidence_, stage);
    if (about == About::first) suspects.resize(std::min<std::size_t>(suspects.size(), 1));
    if (about == About::unexplained)
      std::erase_if(suspects, [&](const auto* one) { return named_.contains(one->key); });
    return suspects;
  }

  SumChecks unexplained_sums() const {
    SumChecks checks = evidence_.balance.failing();
    std::erase_if(checks, [&](const SumCheck* check) { return named_.contains(check->key); });
    std::ranges::stable_sort(checks, std::greater{}, [](const SumCheck* check) {
      return std::min<Index>(check->elements(), capture::kBuckets);
    });
    return checks;
  }

  // What an aborted step lacks, it never got to.
  bool lacks_gradients_to_compare(const Row& row) const {
    if (!evidence_.runs.reference || !evidence_.aborted() || row.stage < Stage::loss || row.stage == Stage::balance)
      return false;
    const Selection gradients = coverage_.admitted(evidence_, Stage::gradients);
    const auto whole = [](const Comparison* tensor) { return tensor->tensor->layout().complete; };
    return gradients.empty() || !std::ranges::all_of(gradients, whole);
  }

  bool is_due(const Row& row) const {
    if (lacks_gradients_to_compare(row)) return row.when == When::even_if_aborted;
    if (row.stage == Stage::balance) {
      const auto left = static_cast<std::size_t>(std::ranges::count_if(unexplained_sums(), is_telling));
      return row.when != When::mostly_unexplained || found_.empty() || 2 * left > evidence_.balance.failing().size();
    }
    const std::size_t left = suspects_of(Stage::gradients, About::unexplained).size();
    const bool settled = !found_.empty() && (left == 0 || found_[0].row->claim == Claim::certain);
    switch (row.when) {
      case When::unnamed: return found_.empty();
      case When::incomplete: return found_.empty() || left > 0;
      case When::unsettled: return !settled;
      case When::mostly_unexplained:
        return !settled && 2 * left > suspects_of(Stage::gradients, About::differing).size();
      default: return true;
    }
  }

  const Evidence& evidence_;
  const Coverage& coverage_;
  const Replicas& replicas_;
  std::vector<Found> found_;
  std::set<std::string> named_;
};

struct Result {
  After after;
  std::vector<Found> found;  // never empty

  std::pair<Stage, Strength> precedence() const { return found[0].precedence(); }
};

bool may_follow(const std::vector<Result>& earlier, After after, Pairing pairing) {
  return after == After::anything || std::ranges::none_of(earlier, [&](const Result& result) {
           const auto [stage, strength] = result.precedence();
           return after == After::nothing || strength == Strength::decisive ||
                  (pairing == Pairing::compared && stage < Stage::gradients);
         });
}

}  // namespace

Finding complete(Finding finding, const Step& step, Stage stage) {
  finding.step = step.number();
  finding.stage = stage;
  if (finding.help.empty()) finding.help = explanation_of(finding.cause.known().value()).help;
  if (finding.collectives.empty() && !finding.tensors.empty())
    finding.collectives = witnesses_of(step, finding.tensors[0]);
  place_in_model(finding, step);
  point_at_line(finding, step);
  return finding;
}

std::vector<Finding> find_causes(const Evidence& evidence, const Coverage& coverage, Pairing pairing,
                                 const Replicas& replicas) {
  std::vector<Result> results;
  for (const RuleGroup& group : rule_groups()) {
    if (std::ranges::count(group.steps, pairing) == 0 || !may_follow(results, group.after, pairing)) continue;
    std::vector<Found> found = GroupRun(evidence, coverage, replicas).run(group.rows);
    if (found.empty()) continue;
    if (group.explains_all) return {std::move(found[0].finding)};
    results.push_back({group.after, std::move(found)});
  }
  std::ranges::stable_sort(results, {}, &Result::precedence);

  // With a reference, the groups see one fault. Without, each sees its own, until the gradients carry it onwards.
  std::vector<Finding> findings;
  for (Result& result : results) {
    if (!findings.empty() && result.after == After::nothing) break;
    const Stage stage = result.precedence().first;
    for (Found& one : result.found) findings.push_back(std::move(one.finding));
    if (evidence.runs.reference || stage >= Stage::gradients) break;
  }
  // Replicas that are apart when a later step begins are what the same fault has left of the steps before it.
  const auto is_aftermath = [](const Finding& one) {
    return one.cause == Cause::unexplained && one.stage == Stage::state;
  };
  if (pairing == Pairing::alone) std::ranges::stable_partition(findings, std::not_fn(is_aftermath));
  return findings;
}

}  // namespace gradparity::diagnose::decision
