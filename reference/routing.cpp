#include "reference/routing.h"

#include <algorithm>

namespace gradparity::reference {

Tensor Routing::choose(const std::string& router, const Tensor& logits, Index top_k, const Shape& whole,
                       Index first_row, const Tensor& positions) {
  const Tensor scores = logits.detach().cpu(), own = std::get<1>(scores.topk(top_k, -1));
  if (const auto found = pinned.find(router); found != pinned.end()) {
    const Tensor theirs = found->second.narrow(0, first_row, own.size(0)).index_select(1, positions);
    const Tensor taken = at::where(theirs < 0, own, theirs);
    audit(router, scores.to(at::kDouble).flatten(0, 1), own.flatten(0, 1), taken.flatten(0, 1));
    return taken.to(logits.device());
  }
  Tensor& all = chosen[router];
  if (!all.defined()) all = at::full({whole[0], whole[1], top_k}, -1, at::kLong);
  all.narrow(0, first_row, own.size(0)).index_copy_(1, positions, own);
  return own.to(logits.device());
}

void Routing::audit(const std::string& router, const Tensor& logits, const Tensor& own, const Tensor& taken) {
  if (std::ranges::count(flips_, router, &capture::Flips::module) == 0) flips_.push_back({router});
  capture::Flips& flips = *std::ranges::find(flips_, router, &capture::Flips::module);
  const Tensor kept = at::zeros_like(logits, at::kBool).scatter_(1, taken, true);
  flips.tokens += own.size(0);
  flips.count += kept.gather(1, own).all(1).logical_not().sum().item<Index>();
  const auto [best, passed_over] = logits.masked_fill(kept, -HUGE_VAL).max(1);
  const auto [worst, preferred] = logits.masked_fill(~kept, HUGE_VAL).min(1);
  const auto [widest, token] = ((best - worst) / logits.square().mean().sqrt()).max(0);
  if (!(widest.item<double>() > flips.gap)) return;
  flips.gap = widest.item<double>();
  flips.own = passed_over[token.item<Index>()].item<int>();
  flips.taken = preferred[token.item<Index>()].item<int>();
}

void join_choices(NamedTensors& all, const NamedTensors& more) {
  for (const auto& [router, experts] : more) {
    Tensor& joined = all[router];
    joined = joined.defined() ? at::where(joined < 0, experts, joined) : experts.clone();
  }
}

}  // namespace gradparity::reference
