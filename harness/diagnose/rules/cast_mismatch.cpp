// Something is in a narrower type than meant. The whole stage is looked at, since a cast can hide within the bounds.

#include "harness/diagnose/rules/cast/detectors.h"

namespace gradparity::diagnose::rules {

Answer cast_mismatch(const Question& asked) {
  for (Rule detector :
       {cast::in_storage, cast::in_inputs, cast::in_reduction, cast::in_transfer, cast::by_underflow, cast::by_bits}) {
    if (Answer finding = detector(asked)) return finding;
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules
