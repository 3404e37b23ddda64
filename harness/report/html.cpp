// The verdict, the findings, the stages and the grid are written here, so that they show where scripts are blocked. The
// page's script draws the rest from the embedded JSON report.

#include <set>

#include "harness/core/text.h"
#include "harness/diagnose/stage.h"
#include "harness/report/formats.h"
#include "harness/report/summary.h"

namespace gradparity::report {
namespace {

const std::map<std::string, std::string_view> kTemplate{
#include "page.inc"
};

// How each stage of a run came out.
struct StageResult {
  std::string stage;
  std::string status;  // passed, failed or unchecked
  std::string reason;  // why it is unchecked
};

// In the judge's order. Empty for a run that was never judged.
std::vector<StageResult> stages_of(const diagnose::Judgement& judgement) {
  std::set<std::string> failed;
  for (const diagnose::Finding& finding : judgement.findings) failed.insert(finding.stage.name());
  for (const diagnose::TensorResult& tensor : judgement.tensors) {
    if (!tensor.ok && !judgement.findings.empty()) failed.insert(name_of(diagnose::stage_of_result(tensor.key)));
  }
  std::vector<StageResult> results;
  for (const diagnose::Named named : diagnose::kAllStages) {
    const std::string& stage = named.name();
    const auto unchecked = std::ranges::find(judgement.unchecked, named, &diagnose::Unchecked::stage);
    if (failed.contains(stage)) {
      results.push_back({stage, "failed"});
    } else if (unchecked != judgement.unchecked.end()) {
      results.push_back({stage, "unchecked", unchecked->reason});
    } else if (std::ranges::count(judgement.checked, named) > 0) {
      const bool decided = judgement.verdict != diagnose::Verdict::inconclusive;
      results.push_back({stage, decided ? "passed" : "unchecked", decided ? "" : "the run has no verdict"});
    } else if (named == diagnose::Stage::balance && !judgement.checked.empty()) {
      results.push_back({stage, "unchecked", "the capture has no contributions"});
    }
  }
  return results;
}

std::string badge(const std::string& status) {
  return fmt::format(R"(<span class="badge {}">{}</span>)", status, label_of(status));
}

std::string render(const std::vector<Line>& lines) {
  std::string html;
  for (const auto& [label, text] : lines) html += fmt::format("<dt>{}</dt><dd>{}</dd>\n", label, escape_xml(text));
  return html.empty() ? "" : "<dl>\n" + html + "</dl>\n";
}

std::string render_lines(const Block& block) {
  return render(block.in_brief()) +
         (block.details.empty() ? ""
                                : "<details><summary>Details</summary>\n" + render(block.details) + "</details>\n");
}

std::string render(const Block& block) {
  return fmt::format("<article class=\"{}\">\n<p>{} <code>{}</code></p>\n{}{}</article>\n", block.status,
                     badge(block.status), escape_xml(block.subject),
                     block.title.empty() ? "" : "<h3>" + escape_xml(block.title) + "</h3>\n", render_lines(block));
}

std::string render(const Grid& grid) {
  std::string html = R"(<tr><th scope="col">Layout</th>)";
  for (const std::string& precision : grid.precisions) html += R"(<th scope="col">)" + escape_xml(precision) + "</th>";
  for (std::size_t l = 0; l < grid.layouts.size(); ++l) {
    html += "</tr>\n<tr><th scope=\"row\">" + escape_xml(grid.layouts[l]) + "</th>";
    for (const std::optional<Cell>& cell : grid.cells[l]) {
      html += cell ? fmt::format(R"(<td><button type="button" data-run="{}">{}<small>{}</small></button></td>)",
                                 cell->run, badge(cell->status), escape_xml(cell->detail))
                   : "<td></td>";
    }
  }
  return html + "</tr>";
}

// One row for each run, of which the page's script shows the chosen one's.
std::string render_stages(const std::vector<Run>& runs) {
  const auto failing = std::ranges::find(runs, "fail", status_of);
  const std::size_t shown = failing == runs.end() ? 0 : failing - runs.begin();
  std::string html;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    std::string row;
    std::map<std::string, Strings> by_reason;
    const auto& findings = runs[i].judgement.findings;
    for (const auto& [stage, status, reason] : stages_of(runs[i].judgement)) {
      const bool is_root = !findings.empty() && findings[0].stage.name() == stage;
      row += fmt::format(R"(<li class="{0}"{2}>{1} <span class="badge">{0}</span></li>)", status, stage,
                         is_root ? R"( aria-current="step")" : "");
      if (status == "unchecked") by_reason[reason].push_back(stage);
    }
    if (row.empty()) continue;
    std::string reasons;
    for (const auto& [reason, stages] : by_reason)
      reasons += fmt::format("<p>{} unchecked: {}</p>", in_words(stages, "and", stages.size()), escape_xml(reason));
    html += fmt::format(
        "<div data-run=\"{}\"{}><ol>{}</ol>{}</div>\n", i, i == shown ? "" : " hidden", row,
        reasons.empty() ? "" : "<details><summary>Why some are unchecked</summary>" + reasons + "</details>");
  }
  return html;
}

// The row of stages says what a note for each would.
Summary summarize_beside_stages(Report report) {
  for (Run& run : report.runs) {
    const std::vector<StageResult> stages = stages_of(run.judgement);
    std::erase_if(run.judgement.unchecked, [&](const diagnose::Unchecked& unchecked) {
      return std::ranges::count(stages, unchecked.stage.name(), &StageResult::stage) > 0;
    });
  }
  return summarize(report);
}

// Inside a script element only "<" can end the data, and in JSON it stands only within strings.
std::string embeddable(const std::string& json) {
  std::string text;
  for (char letter : json) letter == '<' ? text += "\\u003c" : text += letter;
  return text;
}

// Replaces each {{slot}} in one pass, so that a user's text is never taken for a slot.
std::string fill(std::string_view page, const std::map<std::string, std::string>& slots) {
  std::string html;
  for (std::size_t open = page.find("{{"); open != std::string_view::npos; open = page.find("{{")) {
    const std::size_t close = page.find("}}", open);
    const std::string name(page.substr(open + 2, close - open - 2));
    html += page.substr(0, open);
    html += slots.contains(name) ? std::string_view(slots.at(name)) : kTemplate.at(name);
    page.remove_prefix(close + 2);
  }
  return html += page;
}

}  // namespace

std::string to_html(const Report& report) {
  const Summary summary = summarize_beside_stages(report);
  std::string first, others;
  for (const Block& block : summary.blocks)
    (first.empty() || block.status == "bisect" ? first : others) += render(block);
  // One run needs neither a count nor a grid.
  const bool is_sweep = report.runs.size() != 1;
  std::string headline = is_sweep || report.unexpected ? summary.whole.title : "";
  headline += (headline.empty() || summary.lead.empty() ? "" : "; ") + summary.lead;
  return fill(kTemplate.at("page.html"), {{"verdict", label_of(summary.status)},
                                          {"badge", badge(summary.status)},
                                          {"name", escape_xml(summary.title)},
                                          {"headline", escape_xml(headline)},
                                          {"notes", render_lines(summary.whole)},
                                          {"root_cause", first},
                                          {"grid", render(summary.grid)},
                                          {"grid_state", is_sweep ? "" : " hidden"},
                                          {"stages", render_stages(report.runs)},
                                          {"findings", others},
                                          {"command", escape_xml(report.command)},
                                          {"versions", escape_xml(provenance(report))},
                                          {"data", embeddable(to_json(report))}});
}

}  // namespace gradparity::report
