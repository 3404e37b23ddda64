// Which dtype a run means to use where.

#include <algorithm>

#include "harness/diagnose/rules/cast/detectors.h"

namespace gradparity::diagnose::rules::cast {
namespace {

using capture::Precision;
using capture::PrecisionOverride;

// What is declared for a name: the last override that covers it, or else the run's.
std::optional<DType> declared(const Step& step, const std::string& name, std::optional<DType> Precision::* general,
                              std::optional<DType> PrecisionOverride::* special) {
  std::optional<DType> type = step.first().precision.*general;
  for (const PrecisionOverride& item : step.first().precision.overrides) {
    if (item.*special && covers(item.pattern, name)) type = item.*special;
  }
  return type;
}

}  // namespace

std::optional<DType> declared_compute(const Step& step, const std::string& name) {
  return declared(step, name, &Precision::compute, &PrecisionOverride::compute);
}

std::optional<DType> declared_reduce(const Step& step, const std::string& name) {
  return declared(step, name, &Precision::reduce, &PrecisionOverride::reduce);
}

bool loses(DType used, DType wanted) {
  return is_float(wanted) && (narrower(used, wanted) || (used == DType::fp16 && wanted == DType::bf16));
}

DType meant(const Evidence& evidence, const std::string& key) {
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  const Kind kind = capture::kind(key);
  const std::string name = capture::name_in(key);
  DType type = reference.has(key) ? reference.dtype(key) : candidate.dtype(key);
  const auto allow = [&](std::optional<DType> other) {
    if (other && narrower(*other, type)) type = *other;
  };
  const auto compute = declared_compute(candidate, name);
  if (capture::has_rows(kind)) {
    if (compute != declared_compute(reference, name)) allow(compute);
    return type;
  }
  const auto master = declared(candidate, name, &Precision::master, &PrecisionOverride::master);
  allow(master);
  // With no master weights declared, weights may be kept in the compute dtype, but buffers have their own.
  if (!master && kind != Kind::buffer && compute != evidence.reference_compute) allow(compute);
  if (kind == Kind::buffer && evidence.compute != DType::fp64) allow(DType::fp32);
  if (kind == Kind::grad || kind == Kind::clipped) {
    const auto reduce = declared_reduce(candidate, name);
    allow(reduce);
    allow(candidate.first().precision.accumulate);
    if (!reduce && !master) allow(compute);
  }
  // A run that declares nothing means what it stores.
  if (candidate.first().precision == Precision{} && kind != Kind::buffer) allow(evidence.compute);
  return type;
}

Finding finding_for(const Strings& keys, std::string message, std::string note) {
  Finding finding{.cause = "cast_mismatch", .tensors = keys, .message = std::move(message), .notes = {std::move(note)}};
  if (capture::has_rows(capture::kind(keys[0]))) {
    // What comes later only inherits the cast.
    finding.tensors.resize(1);
    finding.module = capture::name_in(keys[0]);
    finding.message = fmt::format("{}, first at {}", finding.message, *finding.module);
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules::cast
