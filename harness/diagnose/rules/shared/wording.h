// Phrases that several rules share.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::rules {

using namespace evidence;

// "error 2.1e-2, bound 7.9e-2". For a tensor that fails in one rank's part alone, that part's figures.
std::string against_bound(double error, double bound);
std::string against_bound(const Comparison& tensor);

// The suspect that is furthest past its bound.
const Comparison& worst_of(const Selection& suspects);

// "the furthest is grad/w (error 2.1e-2, bound 7.9e-3)"
std::string name_furthest(const Comparison& worst);

// The rank whose part is at fault, if the suspects agree on one and the run has others.
std::optional<int> lone_rank(const Selection& suspects, const Step& step);

// " on ranks 1, 3", and the finding's rank if there is one. Nothing if they are all the ranks.
std::string place_on(const std::set<int>& ranks, const Step& step, Finding& finding);

// "1 gradient was", "4 gradients were"
std::string with_verb(std::size_t count, std::string_view noun, std::string_view one, std::string_view many);

// How `count` gradients are missing, of which `zeros` are stored as zeros: "absent", "all zero", or either.
const char* how_missing(std::size_t zeros, std::size_t count);

// The note for ranks whose loss scalers skipped `what`, where the others' did not.
std::string skipped_alone(const std::vector<int>& ranks, std::string_view what);

// The first axis on which two ranks have different places. Nothing for a rank and itself.
std::optional<std::string> axis_between(const Step& step, int a, int b);

// "axis tp", "axes ddp and fsdp"
std::string name_axes(const AxisNames& axes);

// Every non-empty subset of the axes, smallest first. Of more than six axes, only each alone and all together.
std::vector<AxisNames> subsets_of(const AxisNames& axes);

// A factor that the mesh or the accumulation can produce, and how.
struct MeshFactor {
  double value;
  std::string meaning;
};
std::vector<MeshFactor> mesh_factors(const Step& step);

// A `wrong_scale` with the fitted factor, or the factor of the mesh that is within `doubt` of it.
Finding scale_finding(const Step& step, double fitted, double doubt);

// The same, for these gradients on these ranks.
Finding scale_finding(const Step& step, double fitted, double doubt, Strings keys, const std::vector<int>& ranks);

}  // namespace gradparity::diagnose::rules
