// Reports for a terminal: at most 100 columns, and no control character from users' text.
#pragma once

#include <string>

#include "harness/report/summary.h"

namespace gradparity::report {

constexpr std::size_t kColumns = 100;

// Whether the file descriptor is a terminal that can be steered, rather than a pipe or a log. Under mpirun none is.
bool is_terminal(int file);

// Whether standard output should be coloured: it is a terminal, and NO_COLOR is not set.
bool use_colour();

struct Style {
  bool colour = false;
  bool verbose = false;  // with each block's details, and with the grid where it shows no difference
};

// The first line has the verdict.
std::string to_terminal(const Report& report, Style style);
std::string to_terminal(const Block& block, Style style);

// `lead` and then the printable text, broken into lines that are indented by `indent`. Ends with a newline.
std::string wrap(const std::string& lead, std::string_view text, std::size_t indent);

// The printable text, cut with "..." to at most `columns`.
std::string shorten(std::string_view text, std::size_t columns);

}  // namespace gradparity::report
