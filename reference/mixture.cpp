#include "reference/families/families.h"

namespace gradparity::reference {

Tensors mix(Context& context, const std::string& name, const Tensor& x, Index top_k, const Expert& expert,
            const Mixture& mixture) {
  const std::string router = name + "." + mixture.router;
  const Tensor logits = widen(context.linear(router, x)), probabilities = logits.softmax(-1);
  const Index experts = logits.size(-1);
  const Tensor chosen = context.choose(router, logits, top_k);  // [rows, positions, top_k]
  const Tensor picked = probabilities.gather(-1, chosen);
  const Tensor gates = context.gates(name, mixture.normalised ? picked / picked.sum(-1, true) : picked, chosen);

  const Tensor counts = at::one_hot(chosen, experts).sum({1, 2});  // [rows, experts]
  const Tensor order = chosen.flatten().argsort(/*stable=*/true, 0);
  const Tensor tokens = x.flatten(0, 1).index_select(0, order.div(top_k, "floor"));
  const Tensor outputs = context.run_experts(name, tokens, counts.sum(0), expert).index_select(0, order.argsort());
  const Tensor mixed = (outputs.view({x.size(0), x.size(1), top_k, -1}) * gates.unsqueeze(-1)).sum(2);
  const Tensor tally = at::stack({probabilities.sum(1), counts.to(probabilities.scalar_type())}, 1);
  return context.leave_mixture(name, mixed.to(outputs.scalar_type()), tally);
}

Tensor balancing_loss(Context& context, const Tensor& tally, Index layers, Index sequence) {
  const Tensor shares = context.over_positions(tally.select(1, 1).detach()) / (layers * sequence);
  return (shares * tally.select(1, 0)).sum() * (static_cast<double>(tally.size(2)) / static_cast<double>(layers));
}

}  // namespace gradparity::reference
