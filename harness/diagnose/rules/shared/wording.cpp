#include "harness/diagnose/rules/shared/wording.h"

#include <algorithm>

namespace gradparity::diagnose::rules {
namespace {

double excess(double distance, double allowed) {
  const double ratio = distance == 0 ? 0 : distance / allowed;
  return std::isnan(ratio) ? HUGE_VAL : ratio;
}

// The part that is furthest past its bound, where the whole tensor is within its own.
const RankPart* worst_part(const Comparison& tensor) {
  const auto worst = std::ranges::max_element(tensor.parts, {},
                                              [](const RankPart& part) { return excess(part.distance, part.allowed); });
  return worst != tensor.parts.end() && !worst->ok && tensor.distance <= tensor.allowed ? &*worst : nullptr;
}

}  // namespace

std::string against_bound(double error, double bound) {
  return fmt::format("error {}, bound {}", scientific(error), scientific(bound));
}

std::string against_bound(const Comparison& tensor) {
  const RankPart* part = worst_part(tensor);
  if (part == nullptr) return against_bound(tensor.error(), tensor.bound());
  const double unit = std::max(part->observed.size, part->allowed);
  return fmt::format("{} on rank {}", against_bound(part->distance / unit, part->allowed / unit), part->rank);
}

const Comparison& worst_of(const Selection& suspects) {
  return *std::ranges::max(suspects, {}, [](const Comparison* tensor) {
    const RankPart* part = worst_part(*tensor);
    return part != nullptr ? excess(part->distance, part->allowed) : excess(tensor->distance, tensor->allowed);
  });
}

std::string name_furthest(const Comparison& worst) {
  return fmt::format("the furthest is {} ({})", worst.key, against_bound(worst));
}

std::optional<int> lone_rank(const Selection& suspects, const Step& step) {
  std::set<int> ranks;
  for (const Comparison* tensor : suspects) {
    const std::vector<int> own = tensor->failing_ranks();
    if (own.empty()) return std::nullopt;
    ranks.insert(own.begin(), own.end());
  }
  return ranks.size() == 1 && step.ranks() > 1 ? std::optional(*ranks.begin()) : std::nullopt;
}

std::string place_on(const std::set<int>& ranks, const Step& step, Finding& finding) {
  if (ranks.empty() || std::ssize(ranks) == step.ranks()) return "";
  if (ranks.size() == 1) finding.rank = *ranks.begin();
  if (ranks.size() > 1) finding.ranks.assign(ranks.begin(), ranks.end());
  return " on " + list_ranks({ranks.begin(), ranks.end()});
}

std::string with_verb(std::size_t count, std::string_view noun, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", counted(count, noun), count == 1 ? one : many);
}

const char* how_missing(std::size_t zeros, std::size_t count) {
  return zeros == 0 ? "absent" : zeros == count ? "all zero" : "absent or all zero";
}

std::string skipped_alone(const std::vector<int>& ranks, std::string_view what) {
  return fmt::format("only {} skipped the {}; a loss scaler's overflow flag must be shared", list_ranks(ranks), what);
}

std::optional<std::string> axis_between(const Step& step, int a, int b) {
  const auto differing = std::ranges::mismatch(step.place(a), step.place(b)).in1;
  if (differing == step.place(a).end()) return std::nullopt;
  return step.mesh().axes[differing - step.place(a).begin()].name;
}

std::string name_axes(const AxisNames& axes) {
  return fmt::format("{} {}", axes.size() == 1 ? "axis" : "axes", fmt::join(axes, " and "));
}

std::vector<AxisNames> subsets_of(const AxisNames& axes) {
  std::vector<AxisNames> subsets;
  if (axes.size() > 6) {
    for (const std::string& axis : axes) subsets.push_back({axis});
    subsets.push_back(axes);
    return subsets;
  }
  for (unsigned chosen = 1; chosen < 1U << axes.size(); ++chosen) {
    AxisNames& subset = subsets.emplace_back();
    for (std::size_t a = 0; a < axes.size(); ++a) {
      if ((chosen >> a & 1U) != 0) subset.push_back(axes[a]);
    }
  }
  std::ranges::stable_sort(subsets, {}, &AxisNames::size);
  return subsets;
}

std::vector<MeshFactor> mesh_factors(const Step& step) {
  std::vector<MeshFactor> factors;
  const auto add = [&](double size, const std::string& what) {
    factors.push_back({size, what});
    factors.push_back({1 / size, "1 over " + what});
  };
  for (const AxisNames& axes : subsets_of(step.axes())) {
    const int size = step.mesh().size(axes);
    add(size,
        fmt::format("the size of {}{}", name_axes(axes), size == step.ranks() ? ", which is the number of ranks" : ""));
  }
  if (step.microbatches() > 1) add(static_cast<double>(step.microbatches()), "the number of microbatches");
  if (const int ranks = step.mesh().size(&Axis::splits_tokens); ranks > 1 && step.microbatches() > 1)
    add(ranks * static_cast<double>(step.microbatches()), "the number of microbatches on all ranks together");
  if (const auto tokens = tokens_of(step); tokens > 1 && std::isfinite(*tokens)) add(*tokens, "the number of tokens");
  return factors;
}

Finding scale_finding(const Step& step, double fitted, double doubt) {
  Finding finding{.cause = Cause::wrong_scale, .factor = fitted, .evidence = {{"fitted_factor", fitted}}};
  Strings meanings;
  for (const MeshFactor& known : mesh_factors(step)) {
    if (std::abs(fitted / known.value - 1) > doubt || (!meanings.empty() && known.value != finding.factor)) continue;
    finding.factor = known.value;
    meanings.push_back(known.meaning);
  }
  finding.notes.push_back(meanings.empty()
                              ? "the factor matches no size of a mesh axis, nor the number of microbatches or tokens"
                              : fmt::format("the factor is {}", fmt::join(meanings, ", and ")));
  if (*finding.factor > 1 && !meanings.empty() && !step.first().collectives) {
    finding.notes.emplace_back("without recorded collectives, a second all-reduce of replicas looks the same");
  }
  return finding;
}

Finding scale_finding(const Step& step, double fitted, double doubt, Strings keys, const std::vector<int>& ranks) {
  Finding finding = scale_finding(step, fitted, doubt);
  finding.tensors = std::move(keys);
  if (ranks.size() == 1) finding.rank = ranks[0];
  if (ranks.size() > 1 && std::ssize(ranks) < step.ranks()) finding.ranks = ranks;
  finding.message = fmt::format("on {}, {} {:.4g} times the reference's", list_ranks(ranks),
                                with_verb(finding.tensors.size(), "gradient", "is", "are"), *finding.factor);
  return finding;
}

}  // namespace gradparity::diagnose::rules
