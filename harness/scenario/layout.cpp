#include "harness/scenario/layout.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <fmt/ranges.h>
#include <numeric>

#include "harness/core/error.h"
#include "harness/core/text.h"

namespace gradparity::scenario {
namespace {

// Other frameworks' names for the data axes.
std::string axis_called(const std::string& name) {
  if (name == "dp" || name == "dp_replicate") return "ddp";
  return name == "dp_shard" ? "fsdp" : name;
}

// From ddp, and from fsdp.
std::pair<int, int> taken_by_ep(const Layout& layout) {
  const int of_fsdp = std::gcd(layout.ep.value_or(1), layout.fsdp.value_or(1));
  return {layout.ep.value_or(1) / of_fsdp, of_fsdp};
}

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

// The layouts of `kind`'s axes on exactly this many ranks. Of two axes, the inner one grows first.
std::vector<Layout> resized(const Layout& kind, int ranks) {
  Layout layout = kind;
  std::vector<std::optional<int>*> axes{&layout.ddp, &layout.fsdp, &layout.tp};
  std::erase_if(axes, [](const auto* axis) { return !*axis; });
  if (axes.size() == 1) {
    *axes[0] = ranks;
    return {layout};
  }
  std::vector<Layout> layouts;
  for (int outer = 2; axes.size() == 2 && outer < ranks; ++outer) {
    if (ranks % outer != 0) continue;
    *axes[0] = outer;
    *axes[1] = ranks / outer;
    layouts.push_back(layout);
  }
  return layouts;
}

std::optional<Layout> largest(const Layout& kind, int ranks, const std::function<bool(const Layout&)>& allowed) {
  for (; ranks > 1; --ranks) {
    for (const Layout& layout : resized(kind, ranks)) {
      if (allowed(layout)) return layout;
    }
  }
  return std::nullopt;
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
    const std::string axis = axis_called(term.substr(0, equals));
    if (axis == "single") throw refusal("\"single\" stands alone; remove it or the rest");
    if (axis == "sp") {
      if (term != axis) throw refusal("sp has no size, since it uses tp's ranks; write it as in \"tp=2,sp\"");
      if (std::exchange(layout.sp, true)) throw refusal("sp is given twice; keep one");
      continue;
    }
    const auto known = std::ranges::find(kLayoutAxes, axis, &LayoutAxis::name);
    if (known == kLayoutAxes.end()) {
      throw refusal(fmt::format("unknown axis \"{}\"; {}", axis.substr(0, 60),
                                suggest(axis, {"ddp", "fsdp", "tp", "sp", "pp", "cp", "ep", "single"})));
    }
    std::optional<int>* size = &(layout.*known->size);
    if (*size) throw refusal(axis + " is given twice; keep one");
    const char *end = term.data() + term.size(), *begin = equals == std::string::npos ? end : term.data() + equals + 1;
    int value = 0;
    if (std::from_chars(begin, end, value).ptr != end || value < 1 || value > kMostRanks) {
      throw refusal(fmt::format("give {} a size from 1 to {}, as in \"{}=2\"", axis, kMostRanks, axis));
    }
    *size = value;
  }
  if (layout.sp && !layout.tp) throw refusal("sp needs tp; write it as in \"tp=2,sp\"");
  if (1.0 * layout.data_ranks() * layout.tensor_ranks() * layout.pp.value_or(1) * layout.cp.value_or(1) > kMostRanks) {
    throw refusal(fmt::format("it has more than the limit of {} ranks; give smaller sizes", kMostRanks));
  }
  if (!layout.experts_fit()) {
    throw refusal(fmt::format("ep={0} does not divide its {1}; ep adds no ranks, so write it as in \"fsdp={0},ep={0}\"",
                              *layout.ep, counted(layout.data_ranks(), "data rank")));
  }
  return layout;
}

std::string Layout::name() const {
  Strings terms;
  for (const auto& [name, size] : kLayoutAxes) {
    if (this->*size) terms.push_back(fmt::format("{}={}", name, *(this->*size)));
    if (size == &Layout::tp && sp) terms.emplace_back("sp");
  }
  return terms.empty() ? "single" : fmt::format("{}", fmt::join(terms, ","));
}

Mesh Layout::mesh() const {
  const auto [of_ddp, of_fsdp] = taken_by_ep(*this);
  Mesh mesh;
  if (pp) mesh.axes.push_back({"pp", Role::pipeline, *pp});
  if (ddp) mesh.axes.push_back({"ddp", Role::data, *ddp / of_ddp});
  if (of_ddp > 1) mesh.axes.push_back({of_fsdp > 1 ? "outer_ep" : "ep", Role::data, of_ddp, true});
  if (fsdp) mesh.axes.push_back({"fsdp", Role::data, *fsdp / of_fsdp});
  if (of_fsdp > 1 || ep == 1) mesh.axes.push_back({"ep", Role::data, of_fsdp, true});
  if (cp) mesh.axes.push_back({"cp", Role::context, *cp});
  if (tp) mesh.axes.push_back({"tp", Role::tensor, *tp});
  return mesh;
}

AxisNames Layout::shard_axes() const {
  return taken_by_ep(*this).second > 1 ? AxisNames{"fsdp", "ep"} : AxisNames{"fsdp"};
}

AxisNames Layout::replica_axes() const {
  const auto [of_ddp, of_fsdp] = taken_by_ep(*this);
  AxisNames axes{"ddp"};
  if (of_ddp > 1) axes.emplace_back(of_fsdp > 1 ? "outer_ep" : "ep");
  if (cp) axes.emplace_back("cp");
  return axes;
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

std::vector<Layout> fit_default_layouts(int ranks, const std::function<bool(const Layout&)>& allowed) {
  std::vector<Layout> layouts(1);
  for (const Layout& layout : default_layouts()) {
    if (ranks == kDefaultRanks && layout.ranks() == ranks && allowed(layout)) layouts.push_back(layout);
  }
  if (layouts.size() > 1) return layouts;
  for (const Layout& kind : default_layouts()) {
    if (const auto layout = largest(kind, std::min(ranks, kMostRanks), allowed)) layouts.push_back(*layout);
  }
  return layouts;
}

}  // namespace gradparity::scenario
