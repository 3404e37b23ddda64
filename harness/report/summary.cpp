#include "harness/report/summary.h"

#include <cctype>

#include "harness/report/blocks.h"
#include "harness/report/terminal.h"

namespace gradparity::report {
namespace {

using diagnose::Finding;
using diagnose::Verdict;

Runs all_runs(const Report& report) {
  Runs runs;
  for (const Run& run : report.runs) runs.push_back(&run);
  return runs;
}

Runs passes_of(const Report& report) {
  Runs passes = all_runs(report);
  std::erase_if(passes, [](const Run* run) { return status_of(*run) != "pass"; });
  return passes;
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
  if (const std::size_t count = warnings_of(all_runs(report)).size(); count > 0)
    parts.push_back("with " + counted(count, "warning"));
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
    summary.whole.lines = warnings_of(passes);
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
    const std::size_t warnings = warnings_of(all_runs(report)).size();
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
