// The logged norm, or the coefficient that was applied, does not follow from the run's own gradients.

#include <algorithm>
#include <map>
#include <set>

#include "harness/diagnose/evidence/terms.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

// Each rank's sum of |gradient|^p over what it holds, or the largest magnitude.
std::vector<double> local_powers(const Step& step, const NormAudit& audit) {
  const double type = audit.clip.norm_type;
  std::vector<double> powers(step.ranks(), 0);
  for (const TensorPtr& gradient : audit.gradients) {
    for (const auto& [rank, length] : gradient->stored_norms(type)) {
      powers[rank] = std::isinf(type) ? std::max(powers[rank], length) : powers[rank] + std::pow(length, type);
    }
  }
  return powers;
}

// The norm that each rank gets by combining the local ones over these axes.
std::vector<double> combined(const Step& step, const std::vector<double>& powers, const AxisNames& axes, double type) {
  std::map<int, double> groups;
  for (int rank = 0; rank < step.ranks(); ++rank) {
    double& sum = groups[step.leader(rank, axes)];
    sum = std::isinf(type) ? std::max(sum, powers[rank]) : sum + powers[rank];
  }
  std::vector<double> norms;
  norms.reserve(step.ranks());
  for (int rank = 0; rank < step.ranks(); ++rank)
    norms.push_back(std::pow(groups[step.leader(rank, axes)], std::isinf(type) ? 1 : 1 / type));
  return norms;
}

// The axes along which the gradients are cut into shards, or along which some have replicas.
AxisNames axes_where(const NormAudit& audit, const AxisNames& among, bool replicated) {
  AxisNames axes = among;
  std::erase_if(axes, [&](const std::string& axis) {
    return std::ranges::none_of(audit.gradients, [&](const TensorPtr& gradient) {
      return (gradient->summed_over({axis})->layout().copies < gradient->layout().copies) == replicated;
    });
  });
  return axes;
}

bool fit(const NormAudit& audit, const std::vector<double>& used, const std::vector<double>& norms) {
  const double bound = std::max(audit.limits.below, audit.limits.above);
  for (std::size_t rank = 0; rank < used.size(); ++rank) {
    if (!std::isnan(used[rank]) && !audit.admits(used[rank]) && !(std::abs(used[rank] / norms[rank] - 1) <= bound))
      return false;
  }
  return true;
}

// Each rank's L2 norm, if it counts each whole gradient `times(key, the rank's index on the axis)`.
std::vector<double> counting(const Step& step, const NormAudit& audit, std::size_t axis,
                             const std::function<double(const std::string&, int)>& times) {
  std::vector<double> squares(step.mesh().axes[axis].size), norms;
  for (std::size_t i = 0; i < audit.keys.size(); ++i) {
    const double own = std::pow(audit.gradients[i]->norm(0, 2), 2);
    for (int index = 0; index < std::ssize(squares); ++index) squares[index] += own * times(audit.keys[i], index);
  }
  norms.reserve(step.ranks());
  for (int rank = 0; rank < step.ranks(); ++rank) norms.push_back(std::sqrt(squares[step.place(rank)[axis]]));
  return norms;
}

// Says how the wrong norms came about, if they are those of some stages or experts.
bool explain_by_parts(const Step& step, const NormAudit& audit, const std::vector<double>& used, Finding& finding) {
  for (const std::string& name : audit.clip.norm_type == 2 ? step.axes(&Axis::splits_model) : AxisNames{}) {
    const std::size_t axis = *step.mesh().find(name);
    const auto stages = [&](const std::string& key) {
      std::set<int> indices;
      for (int rank : step.holders(key)) indices.insert(step.place(rank)[axis]);
      return indices;
    };
    const auto fits = [&](const auto& times) { return fit(audit, used, counting(step, audit, axis, times)); };
    if (!step.mesh().axes[axis].splits_layers()) {
      if (!fits([&](const std::string& key, int) { return is_split_by_expert(step, key, axis) ? 0 : 1; })) continue;
      finding.message = fmt::format("the norm omits the expert parameters, which are sharded over axis {}", name);
    } else if (fits([&](const std::string& key, int stage) { return stages(key).count(stage); })) {
      finding.message = "each stage has the norm of its own gradients: it was never combined over axis " + name;
    } else if (fits([&](const std::string& key, int) { return stages(key).size(); })) {
      finding.message = "the norm counts a tied weight once for each of its stages on axis " + name;
    } else {
      continue;
    }
    finding.axis = name;
    return true;
  }
  return false;
}

// Says how the wrong norms came about, if they are local norms combined over some axes.
void explain_norms(const Step& step, const NormAudit& audit, const std::vector<double>& used, Finding& finding) {
  const auto is_right = [&](double norm) { return std::isnan(norm) || audit.admits(norm); };
  if (!std::ranges::all_of(used, is_right) && explain_by_parts(step, audit, used, finding)) return;
  const std::vector<double> powers = local_powers(step, audit);
  std::vector<AxisNames> options = subsets_of(step.axes());
  options.insert(options.begin(), AxisNames{});
  for (const AxisNames& axes : options) {
    if (!fit(audit, used, combined(step, powers, axes, audit.clip.norm_type))) continue;
    AxisNames others = step.axes();
    std::erase_if(others, [&](const std::string& axis) { return std::ranges::count(axes, axis) > 0; });
    const AxisNames cut = axes_where(audit, others, false), repeated = axes_where(audit, axes, true);
    if (!cut.empty()) {
      finding.axis = cut[0];
      finding.message =
          fmt::format("the norm is that of the local shard: it was never combined over {}", name_axes(cut));
    } else if (!repeated.empty()) {
      finding.axis = repeated[0];
      finding.message =
          fmt::format("the norm counts the replicas of {} {} times", name_axes(repeated), step.mesh().size(repeated));
    }
    return;
  }
}

Finding wrong_norm(const Step& step, const NormAudit& audit) {
  Finding finding{.cause = Cause::wrong_clip_norm,
                  .tensors = {audit.clip.norm_key},
                  .message = "the logged norm does not follow from the run's own gradients"};
  std::vector<int> wrong;
  for (int rank = 0; rank < step.ranks(); ++rank) {
    if (!std::isnan(audit.logged[rank]) && !audit.admits(audit.logged[rank])) wrong.push_back(rank);
  }
  if (wrong.empty()) finding.message = "the ranks logged different norms";
  if (wrong.size() == 1 && step.ranks() > 1) finding.rank = wrong[0];
  const int shown = wrong.empty() ? 0 : wrong[0];
  explain_norms(step, audit, audit.logged, finding);
  finding.notes.push_back(fmt::format("rank {} logged {:.7g}; the gradients' norm is {:.7g} ({})", shown,
                                      audit.logged[shown], audit.own, against_bound(audit.error, audit.bound)));
  finding.evidence = {{"logged", audit.logged[shown]}, {"norm", audit.own}, {"bound", audit.bound}};
  return finding;
}

// Each rank's clipped gradients must be a multiple of its gradients; otherwise no coefficient explains them.
Answer wrong_coefficient(const Step& step, const std::vector<NormAudit>& norms, const Selection& suspects) {
  if (suspects.empty() || norms.empty()) return std::nullopt;
  std::map<int, Moments> by_rank;
  for (const Comparison* tensor : suspects) {
    const auto own = whole_values(&step, sibling(Kind::grad, tensor->key), tensor->tensor->shape());
    if (!own) return std::nullopt;
    const double allowed = margin::kSameNumber + 2 * margin::kOneOperation * unit_roundoff(step.dtype(tensor->key));
    for (const auto& [rank, sums] : compare::moments_by_rank(*tensor->tensor, *own)) {
      const double residual = std::sqrt(std::max(0.0, 1 - sums.fit() * sums.ab / sums.aa));
      if (sums.aa > 0 && !(residual <= allowed)) return std::nullopt;
      by_rank[rank] += sums;
    }
  }
  const auto covering = std::ranges::find_if(norms, [&](const NormAudit& norm) {
    return std::ranges::count(norm.keys, sibling(Kind::grad, suspects[0]->key)) > 0;
  });
  const NormAudit& norm = covering == norms.end() ? norms[0] : *covering;
  const auto& furthest = *std::ranges::max_element(
      by_rank, {}, [&](const auto& item) { return std::abs(item.second.fit() - norm.coefficient); });
  const double applied = furthest.second.fit();
  Finding finding{.cause = Cause::wrong_clip_norm,
                  .tensors = keys_of(suspects),
                  .evidence = {{"applied", applied}, {"coefficient", norm.coefficient}}};
  if (furthest.second.dd == 0) {
    finding.message = with_verb(suspects.size(), "gradient", "was", "were") + " never clipped";
  } else {
    finding.message = "the coefficient that was applied does not follow from the norm and the threshold";
    std::vector<double> implied(step.ranks(), std::nan(""));
    for (const auto& [rank, sums] : by_rank)
      implied[rank] = sums.dd > 0 ? norm.clip.max_norm / sums.fit() - kClipEpsilon : std::nan("");
    explain_norms(step, norm, implied, finding);
  }
  finding.notes.push_back(
      fmt::format("rank {} multiplied by {:.7g}; a norm of {:.7g} and a threshold of {:g} give {:.7g}", furthest.first,
                  applied, norm.own, norm.clip.max_norm, norm.coefficient));
  return finding;
}

}  // namespace

Answer wrong_norm_or_coefficient(const Step& step, const std::vector<NormAudit>& norms, const Selection& suspects) {
  for (const NormAudit& norm : norms) {
    if (!norm.ok()) return wrong_norm(step, norm);
  }
  return wrong_coefficient(step, norms, suspects);
}

Answer wrong_clip_norm(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  if (evidence.skipped()) return std::nullopt;
  // Against the reference's clipped gradients, the threshold that explains a coefficient is not known.
  const bool by_formula = evidence.clipping.basis == ClipEvidence::Basis::formula;
  return wrong_norm_or_coefficient(evidence.candidate(), evidence.clipping.audit.norms,
                                   by_formula ? asked.suspects : Selection{});
}

// No formula says what the clipped gradients should be, but they are a multiple of the reference's.
Answer clipped_scale(const Question& asked) {
  const Scale& scale = asked.evidence.clipping.scale;
  if (scale.ok || asked.tensors.empty()) return std::nullopt;
  return Finding{.cause = Cause::wrong_clip_norm,
                 .tensors = keys_of(asked.tensors),
                 .factor = scale.factor,
                 .message = fmt::format("the clipped gradients are {:.4g} times the reference's", scale.factor),
                 .notes = {"the gradients match before the clip"},
                 .help = "give both runs the same threshold; if the clip is by a norm, see that it is over all shards",
                 .evidence = {{"fitted_factor", scale.factor}, {"bound", scale.bound}}};
}

// The runs declare different thresholds, and the lower one clips.
Answer wrong_threshold(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const auto &own = evidence.candidate().first().clips, &expected = evidence.reference().first().clips;
  if (evidence.skipped() || own.size() != expected.size()) return std::nullopt;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const NormAudit& norm = evidence.clipping.audit.norms[i];
    const double applied = clip_coefficient(own[i].max_norm, norm.own);
    const double wanted = clip_coefficient(expected[i].max_norm, norm.own);
    const bool comparable = own[i].norm_key == expected[i].norm_key && own[i].norm_type == expected[i].norm_type;
    if (!comparable || evidence.overrides.ignores(own[i].norm_key) ||
        !(std::abs(applied - wanted) > margin::kSameNumber * wanted)) {
      continue;
    }
    return Finding{.cause = Cause::wrong_clip_norm,
                   .tensors = {own[i].norm_key},
                   .message = fmt::format("the threshold is {:g}, and the reference's is {:g}", own[i].max_norm,
                                          expected[i].max_norm),
                   .notes = {fmt::format("the gradients' norm is {:.7g}", norm.own)},
                   .help = "give both runs the same max_norm",
                   .evidence = {{"applied", applied}, {"coefficient", wanted}}};
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules
