#include "harness/report/terminal.h"

#include <cstdlib>
#include <fmt/ranges.h>
#include <unistd.h>

#include "harness/core/launcher.h"
#include "harness/core/text.h"

namespace gradparity::report {
namespace {

// The start of a text, and its width.
struct Stretch {
  std::size_t bytes = 0, columns = 0;
};

// The longest that fits. From U+3000 up, where the wide scripts lie, a character counts as two columns.
Stretch fit(std::string_view text, std::size_t columns) {
  Stretch stretch;
  while (stretch.bytes < text.size()) {
    const Character next = first_character(text.substr(stretch.bytes)).value_or(Character{});
    const std::size_t width = next.code >= 0x3000 ? 2 : 1;
    if (stretch.columns + width > columns) break;
    stretch = {stretch.bytes + next.bytes, stretch.columns + width};
  }
  return stretch;
}

std::size_t columns_of(std::string_view text) { return fit(text, std::string_view::npos).columns; }
std::size_t fitting(std::string_view text, std::size_t columns) { return fit(text, columns).bytes; }

std::string pad(std::string text, std::size_t columns) {
  return text.append(columns - std::min(columns, columns_of(text)), ' ');
}

// Colours the first `bytes` of the text, once it has been laid out.
std::string paint(std::string text, std::size_t bytes, const std::string& status, bool colour) {
  if (!colour) return text;
  const int code = status == "pass" ? 32 : status == "fail" ? 31 : status == "bisect" || status == "setup" ? 36 : 33;
  return fmt::format("\x1b[1;{}m{}", code, text.insert(std::min(bytes, text.size()), "\x1b[0m"));
}

std::string heading(const std::string& status, const std::string& text, bool colour) {
  const std::string label = label_of(status);
  return paint(wrap(label + "  ", text, 8), label.size(), status, colour);
}

std::string render(const std::vector<Line>& lines) {
  std::string text;
  for (const auto& [label, line] : lines) text += wrap(pad("  " + label, 8), line, 8);
  return text;
}

std::string word_of(const Cell& cell) { return cell.status == "fail" ? "FAIL" : cell.status; }

std::string render(const Grid& grid, bool colour) {
  constexpr std::size_t kWidestLayout = 36, kWidestCell = 26;
  const auto text_of = [&](const std::optional<Cell>& cell) {
    return cell ? shorten(word_of(*cell) + (cell->detail.empty() ? "" : " ") + cell->detail, kWidestCell) : "-";
  };
  std::size_t first_width = 6;
  Strings layouts, precisions;
  std::vector<std::size_t> widths;
  for (const std::string& layout : grid.layouts) {
    first_width = std::max(first_width, columns_of(layouts.emplace_back(shorten(layout, kWidestLayout))));
  }
  for (std::size_t p = 0; p < grid.precisions.size(); ++p) {
    widths.push_back(columns_of(precisions.emplace_back(shorten(grid.precisions[p], kWidestCell))));
    for (const auto& row : grid.cells) widths[p] = std::max(widths[p], columns_of(text_of(row[p])));
  }
  std::string text;
  const auto end_line = [&] { text.erase(text.find_last_not_of(' ') + 1).push_back('\n'); };
  // Precisions that do not fit beside each other go on in a second table.
  for (std::size_t begin = 0, end = 0; begin < widths.size(); begin = end) {
    for (std::size_t used = 2 + first_width; end < widths.size() && (used += 2 + widths[end]) <= kColumns;) ++end;
    text += "  " + pad("layout", first_width);
    for (std::size_t p = begin; p < end; ++p) text += "  " + pad(precisions[p], widths[p]);
    end_line();
    for (std::size_t l = 0; l < layouts.size(); ++l) {
      text += "  " + pad(layouts[l], first_width);
      for (std::size_t p = begin; p < end; ++p) {
        const std::optional<Cell>& cell = grid.cells[l][p];
        const std::string padded = pad(text_of(cell), widths[p]);
        text += "  " + (cell ? paint(padded, word_of(*cell).size(), cell->status, colour) : padded);
      }
      end_line();
    }
    end_line();
  }
  return text;
}

}  // namespace

bool is_terminal(int file) {
  // A launcher gives its ranks a pseudo-terminal even where its own output goes to a file, and they cannot tell.
  if (launcher_rank()) return false;
  const char* kind = std::getenv("TERM");
  return isatty(file) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

bool use_colour() {
  const char* plain = std::getenv("NO_COLOR");
  return is_terminal(STDOUT_FILENO) && (plain == nullptr || *plain == '\0');
}

std::string shorten(std::string_view text, std::size_t columns) {
  const std::string shown = printable(text);
  return columns_of(shown) <= columns ? shown : shown.substr(0, fitting(shown, columns - 3)) + "...";
}

std::string wrap(const std::string& lead, std::string_view text, std::size_t indent) {
  const std::string shown = printable(text);
  std::string lines, start = lead;
  std::string_view rest = shown;
  do {
    std::size_t cut = fitting(rest, kColumns - std::min(columns_of(start), kColumns - 2));
    if (const std::size_t space = rest.rfind(' ', cut); cut < rest.size() && space != std::string::npos && space > 0) {
      cut = space;
    }
    start += rest.substr(0, cut);
    lines += start.substr(0, start.find_last_not_of(' ') + 1) + '\n';
    rest.remove_prefix(std::min(rest.find_first_not_of(' ', cut), rest.size()));
    start.assign(indent, ' ');
  } while (!rest.empty());
  return lines;
}

std::string to_terminal(const Block& block, Style style) {
  const std::string title = block.subject + (block.subject.empty() ? "" : "  ") + block.title;
  return heading(block.status, title, style.colour) + render(style.verbose ? block.in_full() : block.in_brief());
}

std::string to_terminal(const Report& report, Style style) {
  const Summary summary = summarize(report);
  Strings parts;
  for (Block block : verdict_first(report, summary)) {
    if (block.status == "setup" && summary.status == "pass" && !style.verbose) continue;
    if (!style.verbose && !block.unchecked.empty()) {
      block.lines = block.in_brief();
      block.lines.back().text += "; --verbose says why";
      block.unchecked.clear();
    } else if (!style.verbose && block.status == "pass") {
      block.lines.push_back({"more", "--verbose gives the details"});
    }
    parts.push_back(to_terminal(block, style));
  }
  if (style.verbose || (report.runs.size() > 1 && summary.status != "pass"))
    parts.push_back(render(summary.grid, style.colour));
  std::string text = fmt::format("{}", fmt::join(parts, "\n"));
  return text.erase(text.find_last_not_of('\n') + 1) + '\n';
}

}  // namespace gradparity::report
