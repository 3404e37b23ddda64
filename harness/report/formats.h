// A report as the text of a file, and back. Users' text stays text in every format.
#pragma once

#include <string>
#include <string_view>

#include "harness/report/report.h"

namespace gradparity::report {

constexpr int kFormat = 1;

// As reports/report.schema.json describes it.
std::string to_json(const Report& report);

// Throws InputError, which names `source` and the field, for a report that is damaged or newer than kFormat.
Report from_json(std::string_view text, const std::string& source);

std::string to_junit(const Report& report);
std::string to_markdown(const Report& report);
std::string to_html(const Report& report);

// The printable text, safe in XML and HTML, as content or in a double-quoted attribute.
std::string escape_xml(std::string_view text);

}  // namespace gradparity::report
