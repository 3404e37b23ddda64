#include "harness/diagnose/resume.h"

#include <algorithm>
#include <fmt/format.h>
#include <ranges>

#include "harness/diagnose/decision/differences.h"
#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/evidence/optimizers.h"
#include "harness/diagnose/evidence/restored.h"
#include "harness/diagnose/evidence/rows.h"

namespace gradparity::diagnose {
namespace {

using namespace evidence;
using capture::Capture;
using capture::Record;

constexpr std::string_view kSaved = "buffer/(saved).", kBeside = "buffer/(beside).";

bool follows_a_save(const Step& step) { return std::ranges::any_of(step.records(), &Record::after_save); }

// A job that saves as it ends leaves only the state with which its next step would have begun.
bool was_taken(const Step& step) { return !step.keys(Kind::updated).empty(); }

// The step that begins with the same weights; or, if none does, the one after the last checkpoint.
Index step_resumed(const Capture& first, const Step& start, const Overrides& overrides) {
  std::vector<Index> numbers = first.steps();
  std::ranges::reverse(numbers);
  std::ranges::stable_partition(numbers, [&](Index number) { return follows_a_save(*first.step(number)); });
  const auto found = std::ranges::find_if(numbers, [&](Index number) {
    return compare_restored(*first.step(number), start, "param/", overrides).lost.empty();
  });
  return found == numbers.end() ? numbers.front() : *found;
}

class Resume {
 public:
  Resume(const Capture& first, const Capture& second, const Overrides& overrides)
      : overrides_(overrides),
        at_(step_resumed(first, *second.first_step(), overrides)),
        first_(first),
        second_(capture::shifted(second, at_ - second.steps().front())),
        before_(first_.step(at_)),
        after_(second_.step(at_)) {
    result_.mesh = after_->mesh();
    for (const Record& record : after_->records()) result_.places.push_back(record.place);
  }

  Judgement judge(const CompareSteps& compare) {
    check_tensors("param/", "the weights");
    check_tensors("state/", "the optimizer's state");
    check_tensors(kSaved, "the model's buffers");
    check_tensors(kBeside, "the weights beside the model, such as a moving average,");
    const std::string obstacle = why_steps_differ();
    if (was_taken(*before_)) {
      check_loss_scale();
      check_schedule();
    }
    if (obstacle.empty()) check_rows_and_generators();
    if (!result_.findings.empty()) {
      result_.verdict = Verdict::fail;
    } else if (obstacle.empty()) {
      result_ = compare(comparable(first_), comparable(second_));
      check_later_averages();
      result_.notes.push_back(fmt::format("{} followed in both runs", counted(std::ssize(common_steps()), "step")));
    } else {
      pass_by_state(obstacle);
    }
    result_.notes.insert(result_.notes.begin(), fmt::format("the second run goes on from step {} of the first", at_));
    decision::add_differences(*first_.step(was_taken(*before_) ? at_ : first_.steps().front()), *after_, result_);
    return std::move(result_);
  }

 private:
  void add(Finding finding, Stage stage, Index step) {
    finding.cause = Cause::not_restored;
    result_.findings.push_back(decision::complete(std::move(finding), *second_.step(step), stage));
  }

  void check_tensors(std::string_view prefix, std::string_view what) {
    const Restored found = compare_restored(*before_, *after_, prefix, overrides_);
    std::ranges::copy(found.results, std::back_inserter(result_.tensors));
    if (found.lost.empty()) return;
    Finding finding{.message = fmt::format("{} did not come back: {} of {}", what, found.lost.size(),
                                           counted(std::ssize(found.results), "tensor"))};
    constexpr std::size_t kMostNotes = 3;
    for (const auto& [key, how] : found.lost) {
      finding.tensors.push_back(key);
      if (finding.notes.size() < kMostNotes) finding.notes.push_back(fmt::format("{} {}", key, how));
    }
    add(std::move(finding), Stage::state, at_);
  }

  void check_loss_scale() {
    const auto before = before_->first().loss_scale, after = after_->first().loss_scale;
    if (!before || !after || before == after) return;
    add({.message = fmt::format("the loss scale did not come back: it is {:g}, and was {:g}", *after, *before)},
        Stage::state, at_);
  }

  // A scheduler that starts anew shows only in the second step, since the optimizer's state has the rate.
  void check_schedule() {
    for (Index number : common_steps()) {
      const auto before = first_.step(number), after = second_.step(number);
      const Strings settings = differing_settings(*before, *after, before->keys(Kind::grad));
      if (settings.empty()) continue;
      return add({.message = "the schedule or the optimizer's settings did not come back", .notes = {settings[0]}},
                 Stage::update, number);
    }
    const Strings &before = before_->first().schedulers, &after = after_->first().schedulers;
    for (const std::string& state : after.empty() ? Strings{} : before) {
      if (std::ranges::count(after, state) > 0) continue;
      return add({.message = "the scheduler's state did not come back, so its later rates will differ",
                  .notes = {"it was " + state, "it is " + in_words(after, "or")}},
                 Stage::update, at_);
    }
  }

  // An average of the weights is no further from its twin than those are, unless its decay is another.
  void check_later_averages() {
    double weights = 0;
    for (Index number : common_steps()) {
      const auto before = first_.step(number), after = second_.step(number);
      for (const TensorResult& weight : compare_restored(*before, *after, "param/", overrides_).results)
        weights = std::max(weights, weight.error);
      Finding finding{.message =
                          "the weights beside the model came back, but then move otherwise, as a moving average does "
                          "whose count of updates was lost"};
      for (const TensorResult& tensor : compare_restored(*before, *after, kBeside, overrides_).results) {
        if (!tensor.ok && tensor.error > tensor.bound + margin::kSensitivity * weights)
          finding.tensors.push_back(tensor.key);
      }
      if (finding.tensors.empty() || result_.verdict != Verdict::pass) continue;
      add(std::move(finding), Stage::update, number);
      result_.verdict = Verdict::fail;
      result_.power.reset();
    }
  }

  // The generators that the step draws from, and whose state differs on some rank. None if the meshes differ.
  Strings other_generators() const {
    std::set<std::string> names;
    for (int rank = 0; rank < before_->ranks() && before_->mesh() == after_->mesh(); ++rank) {
      const Record &before = before_->records()[rank], &after = after_->records()[rank];
      for (const std::string& name : before.drawn_from) {
        if (!before.generators.contains(name) || !after.generators.contains(name)) continue;
        if (before.generators.at(name) != after.generators.at(name)) names.insert(name);
      }
    }
    return {names.begin(), names.end()};
  }

  void check_rows_and_generators() {
    const RowMatch rows = match_rows(*before_, *after_, overrides_);
    const Strings generators = other_generators();
    if (rows.state == RowMatch::State::different) {
      Finding finding{.tensors = rows.keys, .message = "the position in the data did not come back"};
      finding.notes = {fmt::format("the first resumed step has {}, and lacks {} of the {} that step {} had",
                                   counted(rows.seen, "row"), rows.missing, rows.expected, at_)};
      if (before_->mesh() == after_->mesh() && before_->first().generators != after_->first().generators)
        finding.message =
            "the position in the data did not come back, or a generator that shuffles or changes the rows";
      return add(std::move(finding), Stage::data, at_);
    }
    const auto has_other_loss = [&](int rank) {
      return before_->values(key_of(Kind::loss), rank) != after_->values(key_of(Kind::loss), rank);
    };
    if (generators.empty() || std::ranges::none_of(std::views::iota(0, before_->ranks()), has_other_loss)) return;
    add({.message = fmt::format("the state of {} random generator did not come back, and the step draws from it",
                                in_words(generators)),
         .notes = {"making a DataLoader's iterator draws from PyTorch's too, so restore that one afterwards"}},
        Stage::data, at_);
  }

  // Why the two runs' steps cannot be compared even if all the state has come back; empty if they can.
  std::string why_steps_differ() const {
    if (!was_taken(*before_))
      return "the first run took no step after its checkpoint, so the schedule, the position in the data, the "
             "generators and the loss scale are not compared; let it run longer";
    if (before_->mesh() == after_->mesh()) return "";
    const RowMatch rows = match_rows(*before_, *after_, overrides_);
    if (rows.state == RowMatch::State::different && rows.seen != rows.expected)
      return "a step has another number of rows in the second layout";
    const auto draws = [](const Record& record) { return !record.drawn_from.empty(); };
    return std::ranges::any_of(before_->records(), draws)
               ? "the step draws random numbers, and the ranks of another layout cannot draw the same"
               : "";
  }

  void pass_by_state(const std::string& why) {
    if (result_.tensors.empty())
      return result_.withhold({Reason::nothing_compared, "the two runs have no state in common"});
    if (first_.has(at_ - 1) && before_->keys(Kind::state).size() < first_.step(at_ - 1)->keys(Kind::state).size())
      return result_.withhold({Reason::nothing_compared, "the optimizer's state could not be read, and " + why});
    result_.verdict = Verdict::pass;
    result_.checked = {Stage::structure, Stage::state};
    for (Stage stage : {Stage::data, Stage::forward, Stage::loss, Stage::backward, Stage::gradients, Stage::update})
      result_.unchecked.push_back({stage, why});
  }

  std::vector<Index> common_steps() const {
    std::vector<Index> numbers = second_.steps();
    std::erase_if(numbers, [&](Index number) { return !first_.has(number) || !was_taken(*first_.step(number)); });
    return numbers;
  }

  // The common steps, without what has been checked above and may be each rank's own.
  Capture comparable(const Capture& run) const {
    const std::vector<Index> numbers = common_steps();
    std::vector<Record> records;
    for (Index number : numbers) {
      const auto before = first_.step(number), own = run.step(number);
      std::set<std::string> left_out;
      for (const std::string& key : own->keys()) {
        const Kind kind = capture::kind(key);
        if (kind == Kind::buffer || (kind == Kind::state && !is_alike_on_all_ranks(*before, key))) left_out.insert(key);
      }
      for (Record record : own->records()) {
        std::erase_if(record.entries, [&](const capture::Entry& entry) { return left_out.contains(entry.key); });
        record.last_step = numbers.back();
        record.ended_early = false;
        records.push_back(std::move(record));
      }
    }
    return Capture::of(std::move(records));
  }

  const Overrides& overrides_;
  Index at_;
  Capture first_, second_;  // both with the first's numbers
  std::shared_ptr<const Step> before_, after_;
  Judgement result_;
};

}  // namespace

bool resumes(const Capture& second, const Capture& first) {
  if (first.steps().empty() || second.steps().empty()) return false;
  const auto run = second.first_step()->first().resumes;
  return run && run == first.first_step()->first().run;
}

Judgement judge_resume(const Capture& first, const Capture& second, const Overrides& overrides,
                       const CompareSteps& compare) {
  return Resume(first, second, overrides).judge(compare);
}

}  // namespace gradparity::diagnose
