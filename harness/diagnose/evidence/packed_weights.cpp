#include "harness/diagnose/evidence/packed_weights.h"

#include <algorithm>
#include <cmath>

#include "harness/compare/viewed_tensor.h"

namespace gradparity::diagnose::evidence {
namespace {

using capture::Kind;
using capture::Step;

constexpr Index kValuesRead = 4096;  // of arbitrary bits, at least one value in 256 is a NaN

bool has_nans(const capture::Piece& piece) {
  const capture::Entry& entry = *piece.entry;
  if (entry.sketch || entry.empty()) return entry.sketch && entry.sketch->nans > 0;
  for (Index i = 0; i < std::min(kValuesRead, entry.stored.size()); ++i) {
    if (std::isnan(entry.stored[i])) return true;
  }
  return false;
}

bool has_finite_gradients(const Step& step) {
  const Strings& keys = step.keys(Kind::grad);
  const auto is_finite = [&](const std::string& key) {
    return std::isfinite(compare::tensor_of(step, key)->norm(0, 2));
  };
  return !keys.empty() && std::ranges::all_of(keys, is_finite);
}

}  // namespace

std::shared_ptr<const Step> without_packed_weights(const std::shared_ptr<const Step>& step) {
  std::set<std::string> packed;
  for (const std::string& key : step->keys(Kind::param)) {
    const bool is_frozen = step->pieces(capture::sibling(Kind::grad, key)).empty();
    if (is_frozen && std::ranges::any_of(step->pieces(key), has_nans))
      packed.insert({key, capture::sibling(Kind::updated, key)});
  }
  if (packed.empty() || !has_finite_gradients(*step)) return step;
  std::vector<capture::Record> records = step->records();
  for (capture::Record& record : records) {
    std::erase_if(record.entries, [&](const capture::Entry& entry) { return packed.contains(entry.key); });
    for (const std::string& key : packed)
      record.left_out[key] = "it is frozen, and has NaNs that reach no gradient, as a packed quantised weight does";
  }
  return std::make_shared<const Step>(std::move(records));
}

}  // namespace gradparity::diagnose::evidence
