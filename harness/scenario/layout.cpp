#include "harness/scenario/layout.h"

#include <cctype>
#include <charconv>

#include "harness/core/error.h"
#include "harness/core/text.h"

namespace gradparity::scenario {
namespace {

// The lower-case terms, such as "tp=2" and "sp". Commas and white space part them, except around "=".
Strings terms_of(std::string_view text) {
  Strings terms;
  bool comma = true, space = false;
  for (const char letter : text) {
    if (letter == ',') {
      comma = true;
    } else if (std::isspace(static_cast<unsigned char>(letter)) != 0) {
      space = true;
    } else {
      if (comma || (space && letter != '=' && !terms.back().ends_with('='))) terms.emplace_back();
      terms.back() += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
      comma = space = false;
    }
  }
  return terms;
}

}  // namespace

Layout Layout::parse(std::string_view text, const std::string& where) {
  const auto refusal = [&](const std::string& problem) {
    return InputError("{}: layout \"{}\": {}", where, text.substr(0, 60), problem);
  };
  const Strings terms = terms_of(text);
  if (terms.empty()) throw refusal(R"(it is empty; give "single", or sizes such as "fsdp=2,tp=2,sp")");
  Layout layout;
  if (terms == Strings{"single"}) return layout;
  for (const std::string& term : terms) {
    const std::size_t equals = term.find('=');
    const std::string axis = term.substr(0, equals);
    if (axis == "single") throw refusal("\"single\" stands alone; remove it or the rest");
    if (axis == "sp") {
      if (term != axis) throw refusal("sp has no size, since it uses tp's ranks; write it as in \"tp=2,sp\"");
      if (std::exchange(layout.sp, true)) throw refusal("sp is given twice; keep one");
      continue;
    }
    std::optional<int>* size = axis == "ddp"    ? &layout.ddp
                               : axis == "fsdp" ? &layout.fsdp
                               : axis == "tp"   ? &layout.tp
                                                : nullptr;
    if (size == nullptr) {
      throw refusal(fmt::format("unknown axis \"{}\"; {}", axis.substr(0, 60),
                                suggest(axis, {"ddp", "fsdp", "tp", "sp", "single"})));
    }
    if (*size) throw refusal(axis + " is given twice; keep one");
    const char *end = term.data() + term.size(), *begin = term == axis ? end : term.data() + equals + 1;
    int value = 0;
    if (std::from_chars(begin, end, value).ptr != end || value < 1 || value > kMostRanks) {
      throw refusal(fmt::format("give {} a size from 1 to {}, as in \"{}=2\"", axis, kMostRanks, axis));
    }
    *size = value;
  }
  if (layout.sp && !layout.tp) throw refusal("sp needs tp; write it as in \"tp=2,sp\"");
  if (std::int64_t{layout.data_ranks()} * layout.tensor_ranks() > kMostRanks) {
    throw refusal(fmt::format("it has more than the limit of {} ranks; give smaller sizes", kMostRanks));
  }
  return layout;
}

std::string Layout::name() const { return mesh().describe() + (sp ? ",sp" : ""); }

Mesh Layout::mesh() const {
  Mesh mesh;
  if (ddp) mesh.axes.push_back({"ddp", Role::data, *ddp});
  if (fsdp) mesh.axes.push_back({"fsdp", Role::data, *fsdp});
  if (tp) mesh.axes.push_back({"tp", Role::tensor, *tp});
  return mesh;
}

std::vector<Layout> default_layouts() {
  return {{},
          {.ddp = 4},
          {.fsdp = 4},
          {.ddp = 2, .fsdp = 2},
          {.tp = 4},
          {.tp = 4, .sp = true},
          {.fsdp = 2, .tp = 2, .sp = true}};
}

}  // namespace gradparity::scenario
