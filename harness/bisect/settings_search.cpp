#include <cctype>

#include "harness/bisect/search.h"
#include "harness/diagnose/decision/sweep.h"

namespace gradparity::bisect {
namespace {

using diagnose::Verdict;

// By setting: the index of its value, where 0 is the baseline's.
using Choice = std::vector<std::size_t>;

std::size_t changes_in(const Choice& choice) { return choice.size() - std::ranges::count(choice, 0); }

class Search {
 public:
  Search(const std::vector<Setting>& settings, const Runner& run, const Control& control, bool all_must_fail)
      : settings_(settings), reruns_(run, control), all_must_fail_(all_must_fail) {}

  report::Report run() {
    const Choice baseline(settings_.size(), 0);
    reruns_.run(values_of(baseline), describe(baseline));
    bool finished = record(baseline).kind != Outcome::Kind::unknown;
    if (!finished) report_.notes.emplace_back("the baseline gave no verdict, so nothing else was run");
    try {
      if (finished && !best_) search();
    } catch (const Stopped& stop) {
      report_.notes.push_back(fmt::format("bisect stopped early: {}", stop.what()));
      finished = false;
    }
    if (best_) return explain(finished);
    report_.verdict = finished ? diagnose::decision::overall_verdict(report_.runs) : Verdict::inconclusive;
    report_.notes.emplace_back("no settings were seen to diverge, so nothing was written");
    return report_;
  }

 private:
  Json values_of(const Choice& choice) const {
    Json values = Json::object();
    for (std::size_t s = 0; s < choice.size(); ++s) values[settings_[s].name] = settings_[s].values[choice[s]];
    return values;
  }

  Strings changes(const Choice& choice) const {
    Strings words;
    for (std::size_t s = 0; s < choice.size(); ++s) {
      const Setting& setting = settings_[s];
      if (choice[s] > 0)
        words.push_back(setting.change.empty() ? setting.name + "=" + setting.values[choice[s]] : setting.change);
    }
    return words;
  }

  std::string describe(const Choice& choice) const {
    return changes_in(choice) == 0 ? "baseline" : fmt::format("{}", fmt::join(changes(choice), ","));
  }

  Outcome record(const Choice& choice) {
    report::Run run = reruns_.last().runs.at(0);
    run.layout = describe(choice);
    const Outcome outcome = outcomes_[choice] = Outcome::of(reruns_.last());
    if (outcome.failed()) {
      best_ = choice;
      failure_ = std::move(run);
    } else {
      run.judgement.tensors.clear();  // a thousand passes of a large model would fill the memory
      report_.runs.push_back(std::move(run));
    }
    return outcome;
  }

  // Only ever called with fewer changes than the best has.
  bool fails(const Choice& choice) {
    if (outcomes_.contains(choice)) return false;
    reruns_.check_stop();
    reruns_.run(values_of(choice), describe(choice));
    return record(choice).failed();
  }

  // Whether any way of making `count` more changes, from setting `first` on, fails.
  bool any_fails(Choice& choice, std::size_t first, std::size_t count) {
    if (count == 0) return fails(choice);
    for (std::size_t s = first; s + count <= choice.size(); ++s) {
      for (choice[s] = 1; choice[s] < settings_[s].values.size(); ++choice[s]) {
        if (any_fails(choice, s + 1, count - 1)) return true;
      }
      choice[s] = 0;
    }
    return false;
  }

  // Changing everything and taking the changes back one by one usually finds the answer in a run per setting. Trying
  // all smaller sets then proves it, or finds a failure that another change had masked.
  void search() {
    Choice everything;
    for (const Setting& setting : settings_) everything.push_back(setting.values.size() - 1);
    if (fails(everything)) {
      for (std::size_t s = 0; s < settings_.size(); ++s) {
        Choice fewer = *best_;
        fewer[s] = 0;
        fails(fewer);
      }
    } else if (all_must_fail_) {
      return;
    }
    for (std::size_t count = 1; count < (best_ ? changes_in(*best_) : settings_.size() + 1); ++count) {
      Choice choice(settings_.size(), 0);
      if (any_fails(choice, 0, count)) return;
    }
  }

  report::Report explain(bool finished) {
    report::Bisection found{.needs = changes(*best_), .smallest = values_of(*best_), .complete = finished};
    locate(failure_, found);
    if (failure_.judgement.findings[0].cause == diagnose::Cause::cast_mismatch) found.kind = "precision";
    found.trials = reruns_.trials();
    for (std::size_t s = 0; s < settings_.size(); ++s) {
      const auto fails_with_it = [&](const auto& tried) { return tried.first[s] > 0 && tried.second.failed(); };
      if ((*best_)[s] == 0 && std::ranges::any_of(outcomes_, fails_with_it))
        found.irrelevant.push_back(settings_[s].name);
    }
    for (const auto& [choice, outcome] : outcomes_) {
      if (outcome.kind != Outcome::Kind::unknown || changes_in(choice) >= changes_in(*best_)) continue;
      report_.notes.push_back(describe(choice) + " gave no verdict, so fewer settings may be enough");
      found.complete = false;
    }
    if (found.needs.empty()) report_.notes.emplace_back("the baseline itself diverges, with no setting changed");
    report_.verdict = Verdict::fail;
    report_.runs = {failure_};
    report_.bisection = std::move(found);
    return report_;
  }

  const std::vector<Setting>& settings_;
  Reruns reruns_;
  bool all_must_fail_;
  std::map<Choice, Outcome> outcomes_;
  std::optional<Choice> best_;
  report::Run failure_;  // the best's
  report::Report report_;
};

Setting parse_setting(const std::string& flag) {
  const std::size_t equals = flag.find('=');
  Setting setting{flag.substr(0, equals)};
  const auto in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.'; };
  if (equals == std::string::npos || setting.name.empty() || !std::ranges::all_of(setting.name, in_name)) {
    throw InputError("--vary {}: give NAME=A,B,... with a name of letters, digits, _, - and .", flag);
  }
  for (const std::string& value : split(flag.substr(equals + 1), ',')) {
    if (std::ranges::count(setting.values, value) > 0) {
      throw InputError("--vary {}: the value \"{}\" is given twice; keep one", flag, value);
    }
    setting.values.push_back(value);
  }
  if (setting.values.size() < 2) throw InputError("--vary {}: give at least two values, the baseline's first", flag);
  return setting;
}

}  // namespace

std::vector<Setting> parse_settings(const Strings& flags) {
  std::vector<Setting> settings;
  for (const std::string& flag : flags) {
    const Setting& added = settings.emplace_back(parse_setting(flag));
    if (std::ranges::count(settings, added.name, &Setting::name) > 1) {
      throw InputError("--vary {}: {} is given twice; list all its values in one flag", flag, added.name);
    }
  }
  return settings;
}

report::Report bisect_settings(const std::vector<Setting>& settings, const Runner& run, const Control& control,
                               bool all_must_fail) {
  return Search(settings, run, control, all_must_fail).run();
}

}  // namespace gradparity::bisect
