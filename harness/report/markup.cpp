#include "harness/core/text.h"
#include "harness/report/formats.h"

namespace gradparity::report {

std::string escape_xml(std::string_view text) {
  std::string escaped;
  for (char letter : printable(text)) {
    switch (letter) {
      case '&': escaped += "&amp;"; break;
      case '<': escaped += "&lt;"; break;
      case '>': escaped += "&gt;"; break;
      case '"': escaped += "&quot;"; break;
      default: escaped += letter;
    }
  }
  return escaped;
}

}  // namespace gradparity::report
