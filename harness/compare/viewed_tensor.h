// What the tensors of whole and of sketched captures share: a view of the ranks' blocks. Each refers to its step, which
// must outlive it.
#pragma once

#include "harness/capture/view.h"
#include "harness/compare/tensor.h"

namespace gradparity::compare {

// Stored or sketched, as the capture has it.
TensorPtr tensor_of(const capture::Step& step, const std::string& key);
TensorPtr tensor_of(capture::TensorView view);

using ViewPtr = std::shared_ptr<const capture::TensorView>;

// A view takes some 600 bytes a rank, so one of a key is made anew for each use.
struct ViewSource {
  const capture::Step* step = nullptr;
  std::string key;
  ViewPtr kept;

  ViewPtr view() const { return kept ? kept : std::make_shared<const capture::TensorView>(*step, key); }
};

// All of the layout but the distinct copies.
Tensor::Layout outline_of(const capture::TensorView& view);

// The ranks whose replicas of a cell a distinct copy stands for.
std::vector<int> holders(const capture::Cell& cell, std::size_t copy, const Tensor::Layout& layout);

// The norm of some elements and of others together.
double joint_norm(double a, double b, double type);

// The Tensor of a capture that stores every value.
TensorPtr stored_tensor(const capture::Step& step, const std::string& key);
TensorPtr stored_tensor(capture::TensorView view);

// Throws InputError if the ranks' blocks overlap so that their sketches do not add up to a copy's.
TensorPtr sketched_tensor(ViewSource source);

// Whether every field is bf16 values as they are stored: unscaled, and no sum.
bool all_plain_bf16(const Fields& fields);

// Adds the moments of each pair over this range of such fields. Returns false, and adds nothing, if some value is too
// small or too large to be squared in fp32, or is not finite.
bool add_bf16_moments(const Fields& fields, Range range, const std::vector<Pair>& pairs, Slots& sums);

}  // namespace gradparity::compare
