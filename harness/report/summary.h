// A report in words, once for all the formats that people read. The text is raw: each format escapes it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/core/text.h"
#include "harness/diagnose/judgement.h"
#include "harness/report/report.h"

namespace gradparity::report {

struct Line {
  std::string label, text;  // "at", "note", "help"
};

// A message as a compiler would give it.
struct Block {
  std::string status;         // fail, pass, inconclusive, refused, or bisect
  std::string subject;        // "tp=4  bf16"
  std::string title;          // "missing_sync: 4 gradients were never summed over axis tp"
  std::vector<Line> lines;    // what no reader may miss
  Strings unchecked;          // stages
  std::vector<Line> details;  // why those are unchecked, every sensitivity, and how the runs were made

  std::vector<Line> in_brief() const;  // the lines, and then one that names the unchecked stages
  std::vector<Line> in_full() const;   // the lines and the details
};

struct Cell {
  std::string status;
  std::string detail;  // the root cause, or how near the worst tensor came to its bound
  std::size_t run = 0;
};

struct Grid {
  Strings layouts, precisions;
  std::vector<std::vector<std::optional<Cell>>> cells;  // by layout, then precision
};

struct Summary {
  std::string status;  // the report's verdict
  std::string title;   // the report's name; of a command, the script alone
  std::string lead;    // how small an error a pass would have caught, or where the runs part; else empty
  Block whole;         // "9 of 21 runs failed", with the notes that hold for all runs
  Grid grid;
  std::vector<Block> blocks;  // the root cause first; runs that say the same share a block
};

Summary summarize(const Report& report);

// The blocks for a reader who starts at the top and may stop there: the first states the report's verdict.
std::vector<Block> verdict_first(const Report& report, const Summary& summary);

// One run's blocks alone.
std::vector<Block> blocks_of(const Run& run);

// "PASS", "FAIL", "NO VERDICT".
std::string label_of(const std::string& status);

// "gradparity 0.1.0, compiler Clang 22.1.0, back end threads"
std::string provenance(const Report& report);

// Dotted names as patterns, in the order of their first names: "layers.*.attn.{q,k}_norm.weight". A number becomes *
// only where the names hold every layer from 0 that `all` has; some layers read "{0,3-5}".
Strings abbreviate(const Strings& names, const Strings& all = {});

}  // namespace gradparity::report
