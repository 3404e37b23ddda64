// Which dtype a run means to use where.

#include "harness/diagnose/rules/cast/detectors.h"

namespace gradparity::diagnose::rules::cast {

DType IntendedDtype::operator()(const std::string& key) const {
  const Step &reference = evidence_.reference(), &candidate = evidence_.candidate();
  const Kind kind = capture::kind(key);
  DType type = reference.has(key) ? reference.dtype(key) : candidate.dtype(key);
  const auto allow = [&](std::optional<DType> other) {
    if (other && narrower(*other, type)) type = *other;
  };
  const auto [pattern, compute, reduce, master] = candidate_.of(key);
  if (capture::has_rows(kind)) {
    if (compute != reference_.of(key).compute) allow(compute);
    // Autocast leaves some outputs wide that are narrow where the weights themselves are cast.
    if (const auto cast = candidate.first().weights_in_use;
        reference.first().weights_in_use && cast != reference.first().weights_in_use)
      allow(cast);
    return type;
  }
  allow(master);
  // With no master weights declared, weights may be kept in the compute dtype, but buffers have their own.
  if (!master && kind != Kind::buffer && compute != evidence_.reference_compute) allow(compute);
  if (kind == Kind::buffer && evidence_.compute != DType::fp64) allow(DType::fp32);
  if (kind == Kind::grad || kind == Kind::clipped) {
    allow(reduce);
    allow(candidate.first().precision.accumulate);
    if (!reduce && !master) allow(compute);
  }
  // A run that declares nothing means what it stores.
  if (candidate.first().precision == capture::Precision{} && kind != Kind::buffer) allow(evidence_.compute);
  return type;
}

bool loses(DType used, DType wanted) {
  return is_float(wanted) && (narrower(used, wanted) || (used == DType::fp16 && wanted == DType::bf16));
}

Finding finding_for(const Strings& keys, std::string message, std::string note) {
  Finding finding{
      .cause = Cause::cast_mismatch, .tensors = keys, .message = std::move(message), .notes = {std::move(note)}};
  if (capture::has_rows(capture::kind(keys[0]))) {
    // What comes later only inherits the cast.
    finding.tensors.resize(1);
    finding.module = capture::name_in(keys[0]);
    finding.message = fmt::format("{}, first at {}", finding.message, *finding.module);
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules::cast
