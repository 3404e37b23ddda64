#include "harness/bisect/ingredients.h"
#include "harness/bisect/search.h"
#include "harness/diagnose/decision/sweep.h"

namespace gradparity::bisect {
namespace {

using diagnose::Verdict;
using Kind = Outcome::Kind;

// The bisection of one failing run.
class Search {
 public:
  Search(const Subject& subject, Reruns& reruns, const Json& failing, report::Report& report)
      : subject_(subject),
        reruns_(reruns),
        report_(report),
        found_(report.bisection.emplace()),
        cause_(Outcome::of(report).name),
        original_(failing),
        ingredients_(ingredients_of(failing)),
        cases_(1, failing) {}

  void run() {
    report_.verdict = Verdict::fail;
    found_.before = subject_.measure(original_);
    locate(report_.runs[0], found_);
    announce();
    try {
      find_place();
      find_kind();
      find_ingredients();
      while (shrink_once()) continue;
      found_.complete = true;
    } catch (const Stopped& stop) {
      report_.notes.push_back(fmt::format("bisect stopped early: {}", stop.what()));
    }
    confirm();
    announce();
  }

 private:
  const Json& best() const { return cases_.back(); }
  bool same(const Outcome& outcome) const { return outcome.failed() && outcome.name == cause_; }

  // The best case as it is written.
  Json smallest() const {
    Json scenario = best();
    for (const char* key : {"name", "description", "origin"}) scenario.erase(key);
    scenario["expect"] = {{"verdict", "fail"}, {"cause", cause_}};
    return scenario;
  }

  void announce() {
    found_.smallest = smallest();
    found_.after = subject_.measure(best());
    found_.trials = reruns_.trials();
    if (subject_.on_best) subject_.on_best(report_);
  }

  // Makes the candidate the best case if it fails with the same cause.
  Outcome propose(const Json& candidate, const std::string& change) {
    Outcome outcome = reruns_.attempt(candidate, change);
    if (same(outcome) && candidate != best()) {
      cases_.push_back(candidate);
      announce();
    }
    return outcome;
  }

  void find_place() {
    Json watched = original_;
    watched["capture"]["activations"] = true;
    if (watched == original_) return;
    const Outcome outcome = reruns_.attempt(watched, "with module outputs and gradients");
    if (!outcome.failed()) return;
    locate(reruns_.last().runs[0], found_);
    if (same(outcome)) return;
    report_.notes.push_back(fmt::format("with module outputs and gradients captured, the first finding is {}: {}",
                                        outcome.name, reruns_.last().runs[0].judgement.findings[0].message));
  }

  void find_kind() {
    if (cause_ == "cast_mismatch") {
      found_.kind = "precision";
      return;
    }
    Json exact = original_;
    exact["precisions"][0] = "fp64";
    const Outcome outcome = reruns_.attempt(exact, "in fp64");
    if (outcome.kind != Kind::unknown) found_.kind = outcome.failed() ? "logic" : "precision";
  }

  // The original with only these ingredients.
  Json keeping(const std::set<std::size_t>& kept) const {
    Json scenario = original_;
    for (std::size_t i = 0; i < ingredients_.size(); ++i) {
      if (!kept.contains(i)) ingredients_[i].switch_off(scenario);
    }
    return scenario;
  }

  // What could take the place of a needed ingredient: a bug in clipping may need sharding, by whichever axis.
  std::vector<std::size_t> stand_ins(std::size_t needed, std::set<std::size_t> kept) {
    const std::string without = "without " + ingredients_[needed].name;
    Json all_others = original_;
    ingredients_[needed].switch_off(all_others);
    if (!same(reruns_.attempt(all_others, "as given, " + without))) return {};
    std::vector<std::size_t> found;
    kept.erase(needed);
    for (std::size_t i = 0; i < ingredients_.size(); ++i) {
      if (i == needed || !kept.insert(i).second) continue;
      if (same(reruns_.attempt(keeping(kept), without + ", with " + ingredients_[i].name))) found.push_back(i);
      kept.erase(i);
    }
    return found;
  }

  // Switches ingredients off one after another, and again, since one can go only once another has.
  void find_ingredients() {
    std::set<std::size_t> kept;
    for (std::size_t i = 0; i < ingredients_.size(); ++i) kept.insert(i);
    std::map<std::size_t, Outcome> without;
    for (std::size_t before = 0; std::exchange(before, kept.size()) != kept.size();) {
      for (const std::size_t i : std::set(kept)) {
        kept.erase(i);
        without[i] = propose(keeping(kept), "without " + ingredients_[i].name);
        if (!same(without[i])) kept.insert(i);
      }
    }
    std::set<std::size_t> relevant = kept;
    for (const std::size_t i : kept) {
      const std::string& name = ingredients_[i].name;
      if (without[i].kind == Kind::unknown) {
        report_.notes.push_back(fmt::format("without {} there was no verdict, so it may or may not matter", name));
        continue;
      }
      if (without[i].failed()) {
        report_.notes.push_back(fmt::format("without {} it still fails, but as {}", name, without[i].name));
      }
      std::set<std::size_t> either{i};
      for (const std::size_t other : stand_ins(i, kept)) either.insert(other);
      relevant.insert(either.begin(), either.end());
      Strings names;
      for (const std::size_t one : either) names.push_back(ingredients_[one].name);
      found_.needs.push_back(in_words(names, "or"));
    }
    for (std::size_t i = 0; i < ingredients_.size(); ++i) {
      if (!relevant.contains(i)) found_.irrelevant.push_back(ingredients_[i].name);
    }
  }

  Outcome propose(const Size& size, Index value) {
    Outcome outcome;
    for (const Json& candidate : size.with(best(), value)) {
      outcome = propose(candidate, fmt::format("{} {}", size.name, value));
      if (outcome.kind != Kind::invalid) break;
    }
    return outcome;
  }

  // Tries values from the smallest up, and last the nearest valid one. Returns whether one kept the cause.
  bool reduce(const Size& size) {
    constexpr Index kWidestGap = 256;  // between valid values, which divisibility spreads out
    const Index now = size.get(best());
    for (const Index value : ladder_below(now)) {
      if (value >= size.least && same(propose(size, value))) return true;
    }
    for (Index value = now - 1; value >= std::max(size.least, now - kWidestGap); --value) {
      if (const Outcome outcome = propose(size, value); outcome.kind != Kind::invalid) return same(outcome);
    }
    return false;
  }

  // Returns whether the best case changed. Once it does not, no single reduction is left.
  bool shrink_once() {
    const std::size_t before = cases_.size();
    for (const Size& size : sizes_of(best())) {
      while (reduce(size)) continue;
    }
    for (const Ingredient& ingredient : ingredients_) {
      Json candidate = best();
      ingredient.switch_off(candidate);
      if (candidate != best()) propose(candidate, "without " + ingredient.name);
    }
    return cases_.size() > before;
  }

  // Runs the very text that will be written. If a failure comes and goes, a larger case that repeats is worth more.
  void confirm() {
    const Control& control = reruns_.control();
    for (bool first = true; !control.is_interrupted(); first = false) {
      if (same(Outcome::of(reruns_.run(smallest(), "the smallest, again")))) return;
      found_.complete = false;
      if (first) report_.notes.emplace_back("a case did not fail again, so the failure may not be deterministic");
      if (cases_.size() == 1) break;
      cases_.resize(control.reason_to_stop() ? 1 : cases_.size() - 1);
    }
    report_.notes.emplace_back("the written case was seen to fail only once");
  }

  const Subject& subject_;
  Reruns& reruns_;
  report::Report& report_;
  report::Bisection& found_;
  const std::string cause_;
  const Json original_;
  const std::vector<Ingredient> ingredients_;
  std::vector<Json> cases_;  // that failed with the cause, each smaller than the one before
};

// The scenario's runs, each as a scenario of its own.
std::vector<Json> runs_of(Json scenario) {
  scenario.erase("expect");
  std::vector<Json> runs;
  for (const Json& layout : scenario.at("layouts")) {
    for (const Json& precision : scenario.at("precisions")) {
      Json& one = runs.emplace_back(scenario);
      one["layouts"] = Json::array({layout});
      one["precisions"] = Json::array({precision});
    }
  }
  return runs;
}

}  // namespace

report::Report bisect_scenario(const Subject& subject, const Control& control) {
  Reruns reruns(subject.run, control);
  report::Report report;
  std::vector<report::Run> runs;
  std::optional<std::string> stopped;
  for (const Json& one : runs_of(subject.scenario)) {
    stopped = runs.empty() ? std::nullopt : control.reason_to_stop();
    if (stopped) break;
    const std::string layout = layout_of(one).name(), precision = precision_name(one["precisions"][0]);
    try {
      report = reruns.run(one, layout + " " + precision);
    } catch (const InputError& error) {
      report.runs = {
          {layout, precision, diagnose::Judgement::without_verdict({diagnose::Reason::not_run, error.what()}), true}};
    }
    if (Outcome::of(report).failed()) {
      Search(subject, reruns, one, report).run();
      return report;
    }
    runs.push_back(report.runs.at(0));
    std::tie(runs.back().layout, runs.back().precision) = std::tie(layout, precision);
  }
  report.runs = std::move(runs);
  report.scenario = subject.scenario;
  report.verdict = stopped ? Verdict::inconclusive : diagnose::decision::overall_verdict(report.runs);
  if (stopped) report.notes.push_back("not every run was made: " + *stopped);
  report.notes.push_back(fmt::format("{}, so there is nothing to bisect and no case was written",
                                     report.verdict == Verdict::pass ? "the scenario passes" : "no run failed"));
  return report;
}

}  // namespace gradparity::bisect
