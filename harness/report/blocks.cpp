#include "harness/report/blocks.h"

namespace gradparity::report {
namespace {

using diagnose::Finding;
using diagnose::Verdict;

constexpr std::size_t kMostFindings = 5, kMostPatterns = 6, kMostCalls = 3;

Strings keys_of(const Run& run) {
  Strings keys;
  for (const auto& tensor : run.judgement.tensors) keys.push_back(tensor.key);
  return keys;
}

Strings patterns_of(const Finding& finding, const Strings& keys) {
  Strings patterns = abbreviate(finding.tensors, keys);
  constexpr std::string_view kUsual = "grad/";
  if (std::ranges::all_of(patterns, [&](const std::string& pattern) { return pattern.starts_with(kUsual); })) {
    for (std::string& pattern : patterns) pattern.erase(0, kUsual.size());
  }
  return patterns;
}

std::string place_of(const Finding& finding, const Strings& keys) {
  const Strings patterns = patterns_of(finding, keys);
  std::string text = fmt::format("step {}", finding.step);
  if (finding.rank) text += fmt::format(", rank {}", *finding.rank);
  if (finding.module) text += ", module " + *finding.module;
  if (!finding.module_class.empty()) text += fmt::format(" ({})", finding.module_class);
  return patterns.empty() ? text : text + ", " + in_words(patterns, "and", kMostPatterns);
}

// `keys` are all that were compared, so that a pattern claims no layer that is sound.
Block block_of(const Finding& finding, const Strings& keys) {
  Block block{.status = "fail", .title = finding.cause.name() + ": " + finding.message};
  block.lines.push_back({"at", place_of(finding, keys)});
  for (const std::string& note : finding.notes) block.lines.push_back({"note", note});
  if (const Index count = finding.consequences; count > 0) {
    block.lines.push_back(
        {"note", fmt::format("{} follow{} from this one", counted(count, "later difference"), count == 1 ? "s" : "")});
  }
  for (std::size_t i = 0; i < std::min(finding.collectives.size(), kMostCalls); ++i) {
    const auto& [ranks, call] = finding.collectives[i];
    block.lines.push_back({"call", list_ranks(ranks) + ": " + core::describe(call)});
  }
  if (finding.collectives.size() > kMostCalls) {
    block.lines.push_back({"call", fmt::format("{} more in the JSON report", finding.collectives.size() - kMostCalls)});
  }
  if (!finding.help.empty()) block.lines.push_back({"help", finding.help});
  return block;
}

// These notes say how the runs were made. Any other may limit what a verdict is worth, and so is always shown.
bool is_routine(const std::string& note, const diagnose::Judgement& judgement) {
  static const Strings kRoutine{"it recorded step*",
                                "the job wrote to a private view *",
                                "ptrace is forbidden here, *",
                                "the reference was given the job's *",
                                "the job was given the baseline's *",
                                "the reference took the candidate's choice of experts",
                                "the reference's own choice differed for some tokens, within rounding *",
                                "step * took the ranks' rows as one batch, *",
                                "the backward pass was compared at *",
                                "the candidate computes *",
                                "* left out activation*: its dimension * is not the batch dimension",
                                "* so the ranks' sum was compared",
                                "* followed in both runs",
                                "in the candidate, the learning rate was far below its full value, *",
                                "in step* the stage \"update\" went unchecked: the reference's weights did not move, *",
                                "with sketches, a dense update is judged on *",
                                "in the run, dropout is on, *",
                                "in the run, * normalises over this rank's batch alone; *",
                                "if no device holds the model, *"};
  // Where no gradient was compared, this is all that a pass means.
  if (note.starts_with("none of these was found: ")) return judgement.power || judgement.verdict != Verdict::pass;
  return matches_any(kRoutine, note);
}

// What a user must know to trust a verdict: where its bounds came from, and what was left out.
void add_caveats(const Runs& runs, Block& block) {
  std::set<std::string> said;
  const auto say = [&](std::vector<Line>& lines, const std::string& text) {
    if (said.insert(text).second) lines.push_back({"note", text});
  };
  for (const Run* run : runs) {
    const diagnose::Judgement& judgement = run->judgement;
    // Nothing is finer than fp64, so no truth would measure it.
    if (judgement.bounds == "dtype" && run->precision == "fp64") {
      say(block.details, "in fp64 the bounds come from the compute dtype");
    } else if (judgement.bounds == "dtype") {
      const bool given = run->captures.contains("truth") || run->optimizer_bytes ||  // as the engine does
                         !run->protection.empty();                                   // check takes none
      say(block.details,
          fmt::format("bounds come from the compute dtype{}", given ? "" : "; diff --truth would measure them"));
    }
    if (judgement.repeat) say(block.details, "a repeat of the reference widened the bounds");
    for (const auto& [pattern, bound, matched] : judgement.overrides) {
      say(block.lines, fmt::format("by your override, {} ({}) {}", pattern, counted(matched, "key"),
                                   bound ? "has the bound " + scientific(*bound) : "is left out"));
    }
    Strings reasons;
    std::map<std::size_t, Strings> stages;
    for (const auto& [stage, reason] : judgement.unchecked) {
      if (std::ranges::count(judgement.findings, stage, &Finding::stage) > 0) continue;  // checked enough to fail
      stages[index_in(reasons, reason)].push_back(stage.name());
      index_in(block.unchecked, stage.name());
    }
    for (const auto& [reason, own] : stages)
      say(block.details, fmt::format("{} unchecked: {}", in_words(own), reasons[reason]));
    for (const std::string& note : judgement.notes)
      say(is_routine(note, judgement) ? block.details : block.lines, note);
  }
}

// For the reasons that quote an error or state a fact. The others end with their own advice.
std::string next_step(const Run& run) {
  using enum diagnose::Reason;
  const auto& code = run.judgement.reason_code;
  const bool is_checked_job = !run.protection.empty();
  if (code == run_failed && is_checked_job) return "see whether the same command runs without gradparity";
  if (code == timed_out && is_checked_job) return "if it is only slow, raise `check --timeout`";
  if (code == step_aborted) return "fix that error, and run it again";
  return "";
}

// With no reference, the figures for the gradients are those of the balance.
std::string describe(const diagnose::Power& power, bool alone) {
  Strings gradients{scientific(power.overall) + " overall"}, later;
  if (power.forward) later.push_back(scientific(*power.forward) + " in a module's output");
  if (power.balance && !alone) later.push_back(scientific(*power.balance) + " in the sum of any one gradient");
  if (std::isfinite(power.scale)) gradients.push_back(scientific(power.scale) + " in scale");
  if (power.rank) gradients.push_back(scientific(*power.rank) + " on one rank");
  gradients.push_back(fmt::format("{} in the weakest tensor, {}", scientific(power.weakest), power.weakest_tensor));
  if (power.clip_norm) later.push_back(scientific(*power.clip_norm) + " in the clip's norm");
  if (power.update) later.push_back(scientific(*power.update) + " in the update");
  return fmt::format("{} of {}{}{}", alone ? "an error in summing the gradients" : "a gradient error",
                     in_words(gradients), later.empty() ? "" : "; and ", in_words(later));
}

bool is_alone(const Run& run) { return run.judgement.bounds == name_of(diagnose::Stage::balance); }

// For each precision, the weakest claim that any of the passing runs makes.
std::vector<std::pair<std::string, diagnose::Power>> powers_of(const Runs& runs) {
  std::vector<std::pair<std::string, diagnose::Power>> powers;
  for (const Run* run : runs) {
    const auto& power = run->judgement.power;
    if (!power) continue;
    const auto found = std::ranges::find(powers, run->precision, [](const auto& each) { return each.first; });
    if (found == powers.end()) {
      powers.emplace_back(run->precision, *power);
    } else {
      found->second = weaker(found->second, *power);
    }
  }
  return powers;
}

}  // namespace

std::size_t index_in(Strings& items, const std::string& item) {
  const std::size_t index = std::ranges::find(items, item) - items.begin();
  if (index == items.size()) items.push_back(item);
  return index;
}

std::string subject_of(const Run& run) { return run.layout + (run.precision.empty() ? "" : "  ") + run.precision; }

std::string list_runs(const Runs& runs) {
  Strings layouts;
  std::map<std::size_t, Strings> precisions;
  for (const Run* run : runs) precisions[index_in(layouts, run->layout)].push_back(run->precision);
  for (const auto& [layout, names] : precisions) {
    if (names != Strings{""}) layouts[layout] += " in " + in_words(names);
  }
  return fmt::format("{}", fmt::join(layouts, "; "));
}

std::vector<Line> warnings_of(const Runs& runs) {
  Strings texts;
  for (const Run* run : runs) {
    for (const std::string& text : run->judgement.warnings) index_in(texts, text);
  }
  std::vector<Line> lines;
  for (std::string& text : texts) lines.push_back({"warn", std::move(text)});
  return lines;
}

std::vector<Block> blocks_of_alike(const Runs& runs) {
  const Run& run = *runs[0];
  const Strings keys = keys_of(run);
  std::vector<Block> blocks;
  for (const Finding& finding : run.judgement.findings) {
    if (blocks.size() == kMostFindings) {
      const auto rest = run.judgement.findings.size() - kMostFindings;
      blocks.back().lines.push_back({"note", counted(rest, "more finding") + " in the JSON report"});
      break;
    }
    blocks.push_back(block_of(finding, keys));
  }
  if (blocks.empty()) {
    blocks.push_back({.status = status_of(run), .title = run.judgement.reason});
    if (std::string help = next_step(run); !help.empty()) blocks[0].lines.push_back({"help", std::move(help)});
  }
  for (Block& block : blocks) block.subject = subject_of(run);
  if (runs.size() > 1) blocks[0].lines.push_back({"also", list_runs({runs.begin() + 1, runs.end()})});
  std::ranges::move(warnings_of(runs), std::back_inserter(blocks.back().lines));
  add_caveats({&run}, blocks.back());
  return blocks;
}

std::string where_runs_part(const Run& run) {
  const Finding& root = run.judgement.findings[0];
  const Strings patterns = patterns_of(root, keys_of(run));
  const std::string layer =
      root.module.value_or(patterns.size() > 1 ? patterns[0] + " and others" : in_words(patterns));
  return fmt::format("the fault shows in step {}{}{}", root.step,
                     root.stage.empty() ? "" : ", at the stage " + root.stage.name(),
                     layer.empty() ? "" : ", in " + layer);
}

std::string claim_of(const Runs& runs) {
  const auto powers = powers_of(runs);
  if (powers.empty()) return "there was nothing to hold the gradients against, so an error in them could pass";
  const diagnose::Power& first = powers[0].second;
  if (is_alone(*runs[0]))
    return fmt::format("with no reference, would have caught an error of {} in summing a gradient",
                       scientific(first.weakest));
  Strings figures;
  for (const auto& [precision, power] : powers) figures.push_back(scientific(power.overall) + " in " + precision);
  return "would have caught a gradient error of " +
         (powers.size() > 1
              ? in_words(figures)
              : fmt::format("{} ({} in the weakest tensor)", scientific(first.overall), scientific(first.weakest)));
}

Strings stages_checked(const Runs& runs) {
  Strings stages;
  for (const auto& stage : runs[0]->judgement.checked) {
    const auto has_it = [&](const Run* run) { return std::ranges::count(run->judgement.checked, stage) > 0; };
    if (std::ranges::all_of(runs, has_it)) stages.push_back(stage.name());
  }
  return stages;
}

Block block_of_passes(const Runs& runs) {
  const Strings stages = stages_checked(runs);
  Block block{.status = "pass", .subject = runs.size() == 1 ? subject_of(*runs[0]) : counted(runs.size(), "run")};
  block.title = stages.empty() ? "no stage was checked in full" : "checked " + in_words(stages);
  block.lines = warnings_of(runs);
  for (const auto& [precision, power] : powers_of(runs)) {
    block.details.push_back({"power", fmt::format("{} catches {}", precision, describe(power, is_alone(*runs[0])))});
  }
  add_caveats(runs, block);
  return block;
}

std::vector<Line> Block::in_brief() const {
  std::vector<Line> shown = lines;
  if (!unchecked.empty()) shown.push_back({"note", in_words(unchecked) + " unchecked"});
  return shown;
}

std::vector<Line> Block::in_full() const {
  std::vector<Line> shown = lines;
  std::ranges::copy(details, std::back_inserter(shown));
  return shown;
}

std::vector<Block> blocks_of(const Run& run) {
  return status_of(run) == "pass" ? std::vector{block_of_passes({&run})} : blocks_of_alike({&run});
}

}  // namespace gradparity::report
