#include "harness/report/summary.h"

#include <cctype>

#include "harness/report/terminal.h"

namespace gradparity::report {
namespace {

using diagnose::Finding;
using diagnose::Verdict;
using Runs = std::vector<const Run*>;

constexpr std::size_t kMostFindings = 5, kMostPatterns = 6, kMostCalls = 3;

std::size_t index_in(Strings& items, const std::string& item) {
  const std::size_t index = std::ranges::find(items, item) - items.begin();
  if (index == items.size()) items.push_back(item);
  return index;
}

std::string subject_of(const Run& run) { return run.layout + (run.precision.empty() ? "" : "  ") + run.precision; }

// "ddp=4 in fp32 and bf16; tp=4 in bf16"
std::string list_runs(const Runs& runs) {
  Strings layouts;
  std::map<std::size_t, Strings> precisions;
  for (const Run* run : runs) precisions[index_in(layouts, run->layout)].push_back(run->precision);
  for (const auto& [layout, names] : precisions) {
    if (names != Strings{""}) layouts[layout] += " in " + in_words(names);
  }
  return fmt::format("{}", fmt::join(layouts, "; "));
}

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

// They come before all that only qualifies the verdict.
void add_warnings(const Runs& runs, std::vector<Line>& lines) {
  Strings warnings;
  for (const Run* run : runs) {
    for (const std::string& text : run->judgement.warnings) index_in(warnings, text);
  }
  for (const std::string& text : warnings) lines.push_back({"warn", text});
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

// The blocks of the first of some runs that came to the same end.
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
  add_warnings(runs, blocks.back().lines);
  add_caveats({&run}, blocks.back());
  return blocks;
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

// What they would have caught, short enough for the first line.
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

// The stages that all of them checked.
Strings stages_checked(const Runs& runs) {
  Strings stages;
  for (const auto& stage : runs[0]->judgement.checked) {
    const auto has_it = [&](const Run* run) { return std::ranges::count(run->judgement.checked, stage) > 0; };
    if (std::ranges::all_of(runs, has_it)) stages.push_back(stage.name());
  }
  return stages;
}

Runs passes_of(const Report& report) {
  Runs passes;
  for (const Run& run : report.runs) {
    if (status_of(run) == "pass") passes.push_back(&run);
  }
  return passes;
}

Block block_of_passes(const Runs& runs) {
  const Strings stages = stages_checked(runs);
  Block block{.status = "pass", .subject = runs.size() == 1 ? subject_of(*runs[0]) : counted(runs.size(), "run")};
  block.title = stages.empty() ? "no stage was checked in full" : "checked " + in_words(stages);
  add_warnings(runs, block.lines);
  for (const auto& [precision, power] : powers_of(runs)) {
    block.details.push_back({"power", fmt::format("{} catches {}", precision, describe(power, is_alone(*runs[0])))});
  }
  add_caveats(runs, block);
  return block;
}

std::string describe(const CaseSize& size) {
  return fmt::format("{}, {}, {}, {}, {}", counted(size.ranks, "rank"), counted(size.layers, "layer"),
                     counted(size.steps, "step"), counted(size.rows, "sample"), counted(size.features, "feature"));
}

Block block_of_bisection(const Bisection& found) {
  Block block{.status = "bisect", .subject = counted(found.trials.size(), "rerun")};
  block.title = found.complete ? "no single change makes it smaller" : "the best case so far; a smaller one may exist";
  const auto say = [&](const char* label, const std::string& text) {
    if (!text.empty()) block.lines.push_back({label, text});
  };
  if (found.step) {
    say("where", fmt::format("step {}{}{}", *found.step, found.stage.empty() ? "" : ", stage " + found.stage,
                             found.module.empty() ? "" : ", module " + found.module));
  }
  say("kind", found.kind);
  Strings needed = found.needs;
  for (std::string& one : needed) {
    if (needed.size() > 1 && one.find(" or ") != std::string::npos) one = fmt::format("({})", one);
  }
  std::string needs = needed.empty() ? "" : "needs " + in_words(needed);
  if (!found.irrelevant.empty()) {
    needs += fmt::format("{}{} {} matter", needs.empty() ? "" : "; ",
                         in_words(found.irrelevant, "and", found.irrelevant.size()),
                         found.irrelevant.size() == 1 ? "doesn't" : "don't");
  }
  say("which", needs);
  if (found.before) say("from", describe(*found.before));
  say("to", found.after ? describe(*found.after) : found.smallest.is_null() ? "" : dump(found.smallest));
  say("wrote", found.out);
  return block;
}

std::string optimizer_note(const Run& run) {
  const auto most = [](const std::vector<Index>& bytes) {
    return in_bytes(bytes.empty() ? 0 : std::ranges::max(bytes));
  };
  const OptimizerBytes& bytes = *run.optimizer_bytes;
  return fmt::format("{} in {}: {} keeps at most {} of state on a rank, where AdamW would keep {}", run.layout,
                     run.precision, bytes.optimizer, most(bytes.by_rank), most(bytes.adamw_by_rank));
}

Cell cell_of(const Run& run, std::size_t index) {
  Cell cell{.status = status_of(run), .run = index};
  if (!run.judgement.findings.empty()) {
    cell.detail = run.judgement.findings[0].cause.name();
  } else if (cell.status == "pass") {
    double nearest = -1;
    for (const auto& tensor : run.judgement.tensors) {
      if (tensor.bound > 0 && tensor.error <= tensor.bound) nearest = std::max(nearest, tensor.error / tensor.bound);
    }
    if (nearest >= 0) cell.detail = fmt::format("{:.0f}% of bound", nearest * 100);
  }
  return cell;
}

Grid grid_of(const std::vector<Run>& runs) {
  Grid grid;
  for (const Run& run : runs) index_in(grid.precisions, run.precision);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const std::size_t column = index_in(grid.precisions, runs[i].precision);
    std::size_t row = 0;  // a run that is listed twice gets a row of its own, so that neither hides the other
    while (row < grid.layouts.size() && (grid.layouts[row] != runs[i].layout || grid.cells[row][column])) ++row;
    if (row == grid.layouts.size()) {
      grid.layouts.push_back(runs[i].layout);
      grid.cells.emplace_back(grid.precisions.size());
    }
    grid.cells[row][column] = cell_of(runs[i], i);
  }
  return grid;
}

std::size_t count_warnings(const Report& report) {
  std::set<std::string> warnings;
  for (const Run& run : report.runs) warnings.insert(run.judgement.warnings.begin(), run.judgement.warnings.end());
  return warnings.size();
}

std::string headline_of(const Report& report) {
  std::map<std::string, Index> counts;
  for (const Run& run : report.runs) ++counts[status_of(run)];
  const auto total = static_cast<Index>(report.runs.size());
  Strings parts;
  for (const auto& [status, words] : {std::pair{"fail", "failed"},
                                      {"inconclusive", "had no verdict"},
                                      {"pass", "passed"},
                                      {"refused", "could not apply"}}) {
    const Index count = counts[status];
    if (count == 0) continue;
    parts.push_back(parts.empty() ? fmt::format("{} of {} {}", count, counted(total, "run"), words)
                                  : fmt::format("{} {}", count, words));
  }
  if (const std::size_t count = count_warnings(report); count > 0) parts.push_back("with " + counted(count, "warning"));
  return parts.empty() ? "nothing was compared" : fmt::format("{}", fmt::join(parts, ", "));
}

// `check` and `watch` name a report after the whole command, which its `command` has too.
std::string title_of(const Report& report) {
  constexpr std::size_t kLongestCommand = 48;
  if (!report.command.ends_with(" -- " + report.name)) return report.name;
  Strings words = split(report.name, ' ');
  for (std::string& word : words) std::erase_if(word, [](char letter) { return letter == '\'' || letter == '"'; });
  for (const char* pattern : {"*.py", "*.sh"}) {
    const auto script = std::ranges::find_if(words, [&](const std::string& word) { return matches(pattern, word); });
    if (script != words.end()) return script->substr(script->rfind('/') + 1);
  }
  const auto module = std::find(words.rbegin(), words.rend(), "-m");
  return shorten(module != words.rend() && module != words.rbegin() ? module[-1] : report.name, kLongestCommand);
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

// "fsdp=2 in bf16, steps 0 to 2"
std::string extent_of(const Run& run) {
  std::vector<Index> steps;
  for (const diagnose::StepScalars& step : run.judgement.steps) {
    if (steps.empty() || step.step > steps.back()) steps.push_back(step.step);
  }
  // A watched run keeps the steps of one sample, and a note counts the rest.
  return list_runs({&run}) + (steps.empty() || !run.judgement.samples.empty() ? "" : ", " + list_steps(steps));
}

void append(const Block& notes, Block& block) {
  std::ranges::copy(notes.lines, std::back_inserter(block.lines));
  std::ranges::copy(notes.details, std::back_inserter(block.details));
}

// Runs with the same signature differ only in their numbers.
Strings signature_of(const Run& run) {
  Strings signature{status_of(run), run.judgement.reason};
  for (const Finding& finding : run.judgement.findings) {
    signature.push_back(fmt::format("{} {} {}", finding.cause.name(), finding.step, finding.axis.value_or("")));
    signature.insert(signature.end(), finding.tensors.begin(), finding.tensors.end());
  }
  return signature;
}

}  // namespace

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

Summary summarize(const Report& report) {
  Summary summary{.status = name_of(outcome_of(report)), .title = title_of(report), .grid = grid_of(report.runs)};
  summary.whole = {.status = summary.status, .title = headline_of(report)};
  if (report.unexpected) summary.whole.title += ", which is not what the scenario expects";
  std::map<Strings, Runs> alike;
  for (const Run& run : report.runs) {
    if (status_of(run) != "pass") alike[signature_of(run)].push_back(&run);
    if (summary.lead.empty() && !run.judgement.findings.empty()) summary.lead = where_runs_part(run);
  }
  for (const char* status : {"fail", "inconclusive", "refused"}) {
    for (const Run& run : report.runs) {
      if (status_of(run) != status) continue;
      const Runs& group = alike[signature_of(run)];
      if (group[0] == &run) std::ranges::move(blocks_of_alike(group), std::back_inserter(summary.blocks));
    }
  }
  if (const Runs passes = passes_of(report); report.verdict == Verdict::fail) {
    add_warnings(passes, summary.whole.lines);
  } else if (!passes.empty()) {
    summary.blocks.push_back(block_of_passes(passes));
    if (summary.status == "pass") summary.lead = claim_of(passes);
  }
  if (report.runs.size() == 1 && !report.runs[0].judgement.differences.empty()) {
    Block& block = summary.blocks.emplace_back(Block{.status = "setup", .subject = subject_of(report.runs[0])});
    block.title = "how the two runs differed as they were started";
    for (const std::string& text : report.runs[0].judgement.differences) block.lines.push_back({"diff", text});
  }
  if (report.bisection) summary.blocks.push_back(block_of_bisection(*report.bisection));

  for (const std::string& note : report.notes) summary.whole.lines.push_back({"note", note});
  std::set<std::string> layouts;
  for (const Run& run : report.runs) {
    const auto& bytes = run.optimizer_bytes;
    // That SGD keeps less than AdamW is no news.
    const bool notable = bytes && bytes->optimizer != "sgd" && bytes->by_rank != bytes->adamw_by_rank;
    if (notable && layouts.insert(run.layout).second) {
      summary.whole.details.push_back({"note", optimizer_note(run)});
    }
  }
  return summary;
}

std::vector<Block> verdict_first(const Report& report, const Summary& summary) {
  std::vector<Block> blocks = summary.blocks;
  const std::string named = summary.title.empty() ? "" : summary.title + ": ";
  if (const auto pass = std::ranges::find(blocks, "pass", &Block::status);
      summary.status == "pass" && pass != blocks.end()) {
    std::rotate(blocks.begin(), pass, pass + 1);
    Block& first = blocks[0];
    std::vector<Line> facts{
        {"run", named + (report.runs.size() == 1 ? extent_of(report.runs[0]) : summary.whole.title)}};
    if (const Strings stages = stages_checked(passes_of(report)); !stages.empty())
      facts.push_back({"ok", in_words(stages)});
    first.lines.insert(first.lines.begin(), facts.begin(), facts.end());
    const std::size_t warnings = count_warnings(report);
    first.subject.clear();
    first.title = summary.lead + (warnings > 0 ? "; " + counted(warnings, "warning") : "");
    append(summary.whole, first);
  } else if (report.runs.size() == 1 && !report.unexpected && !blocks.empty() && blocks[0].status == summary.status) {
    append(summary.whole, report.bisection ? blocks.back() : blocks[0]);
  } else {
    blocks.insert(blocks.begin(), summary.whole)->title.insert(0, named);
  }
  return blocks;
}

std::string label_of(const std::string& status) {
  std::string label = status == "inconclusive" ? "no verdict" : status;
  for (char& letter : label) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  return label;
}

std::string provenance(const Report& report) {
  Strings parts;
  for (const auto& [name, version] : report.versions) {
    parts.insert(name == "gradparity" ? parts.begin() : parts.end(), name + " " + version);
  }
  if (!report.backend.empty()) parts.push_back("back end " + report.backend);
  if (!report.device.empty()) parts.push_back("device " + report.device);
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace gradparity::report
