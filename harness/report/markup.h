// Users' text inside markup.
#pragma once

#include <string>
#include <string_view>

namespace gradparity::report {

// The printable text, safe in XML and HTML, as content or in a double-quoted attribute.
std::string escape_xml(std::string_view text);

}  // namespace gradparity::report
