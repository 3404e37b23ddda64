#include <cctype>

#include "harness/report/formats.h"
#include "harness/report/terminal.h"

namespace gradparity::report {
namespace {

// GitHub refuses a comment of more than 65,536 characters. Four parts of this size, and the rest, stay below that.
constexpr std::size_t kLongestPart = 12'000, kLongestText = 1'000;

std::string escape(std::string_view raw) {
  const std::string text = escape_xml(shorten(raw, kLongestText));
  const auto in_word = [&](std::size_t i) {
    return i < text.size() && std::isalnum(static_cast<unsigned char>(text[i])) != 0;
  };
  std::string escaped;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool emphasis = text[i] == '_' && !(in_word(i - 1) && in_word(i + 1));
    if (emphasis || std::string_view("\\`*[]|~$#").find(text[i]) != std::string_view::npos) escaped += '\\';
    escaped += text[i];
    if (text[i] == '@') escaped += "&#8203;";  // or a name would notify a stranger
  }
  return escaped;
}

// Joins as many whole pieces as fit.
std::string within_limit(const Strings& pieces) {
  std::string text;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (text.size() + pieces[i].size() > kLongestPart) {
      return text + fmt::format("\n{} more in the JSON report.\n", pieces.size() - i);
    }
    text += pieces[i];
  }
  return text;
}

void add(const std::vector<Line>& lines, Strings& pieces) {
  for (const auto& [label, text] : lines) pieces.push_back(fmt::format("- **{}** {}\n", label, escape(text)));
}

Strings rows_of(const Grid& grid) {
  if (grid.layouts.empty()) return {};
  std::string head = "\n| Layout |", rule = "\n| --- |";
  for (const std::string& precision : grid.precisions) {
    head += " " + escape(precision) + " |";
    rule += " --- |";
  }
  Strings rows{head + rule + '\n'};
  for (std::size_t l = 0; l < grid.layouts.size(); ++l) {
    std::string row = "| " + escape(grid.layouts[l]) + " |";
    for (const std::optional<Cell>& cell : grid.cells[l]) {
      if (cell) row += cell->status == "fail" ? " **FAIL**" : " " + cell->status;
      if (cell && !cell->detail.empty()) row += " (" + escape(cell->detail) + ")";
      row += " |";
    }
    rows.push_back(row + '\n');
  }
  return rows;
}

}  // namespace

std::string to_markdown(const Report& report) {
  const Summary summary = summarize(report);
  Strings notes, blocks;
  add(summary.whole.in_full(), notes);
  for (const Block& block : summary.blocks) {
    const std::vector<Line> lines = block.in_full();
    blocks.push_back(fmt::format("\n### {} {}\n\n{}{}", label_of(block.status), escape(block.subject),
                                 block.title.empty() ? "" : "**" + escape(block.title) + "**\n",
                                 lines.empty() ? "" : "\n"));
    add(lines, blocks);
  }
  std::string text = fmt::format("## gradparity: {}{}\n\n{}{}.\n", label_of(summary.status),
                                 summary.title.empty() ? "" : ", " + escape(summary.title), summary.whole.title,
                                 summary.lead.empty() ? "" : "; " + escape(summary.lead));
  text +=
      (notes.empty() ? "" : "\n") + within_limit(notes) + within_limit(rows_of(summary.grid)) + within_limit(blocks);
  if (!report.command.empty()) {
    text += within_limit({fmt::format("\nTo repeat it:\n\n<pre>{}</pre>\n", escape_xml(report.command))});
  }
  return report.versions.empty() ? text : text + "\nVersions: " + escape(provenance(report)) + '\n';
}

}  // namespace gradparity::report
