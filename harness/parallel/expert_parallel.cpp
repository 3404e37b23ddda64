// Each ep rank holds a run of consecutive experts. Tokens go to their experts' ranks by an uneven all-to-all and come
// back by another, and the backward pass of each is the other.
#include "harness/parallel/context.h"

namespace gradparity::parallel {
namespace {

// With `anchored`, every rank takes part in the backward pass, even one whose own rows need no gradient.
Tensor exchange(Collectives& collectives, const Tensor& rows, const Shape& sent, const Shape& received, bool anchored) {
  const Tensor anchor =
      at::empty({0}, at::device(rows.device())).requires_grad_(anchored && at::GradMode::is_enabled());
  return differentiable(
      Tensors{rows, anchor},
      [&](const Tensors& given) { return Tensors{collectives.all_to_all(given[0], sent, received, kEp)}; },
      [&collectives, sent, received](const Tensors& grads) {
        return Tensors{grads[0].defined() ? collectives.all_to_all(grads[0], received, sent, kEp) : Tensor(), Tensor()};
      })[0];
}

}  // namespace

Tensor dispatch_and_combine(Collectives& collectives, const Tensor& tokens, const Tensor& counts,
                            const reference::Expert& expert, bool trains) {
  const Index ranks = collectives.size(kEp), each = counts.size(0) / ranks, first = collectives.index(kEp) * each;
  const Tensor arriving = collectives.all_gather(counts, kEp).narrow(1, first, each);  // [ranks, own experts]
  const Shape sent = reference::numbers_in(counts.view({ranks, each}).sum(1)),
              received = reference::numbers_in(arriving.sum(1));

  // The tokens arrive by rank, and within each by expert.
  const Tensor experts = at::arange(each, counts.options()).repeat({ranks}).repeat_interleave(arriving.flatten());
  const Tensor order = experts.argsort(/*stable=*/true, 0);
  Tensors parts = exchange(collectives, tokens, sent, received, false)
                      .index_select(0, order)
                      .split_with_sizes(reference::numbers_in(arriving.sum(0)));
  for (Index i = 0; i < each; ++i) parts[i] = expert(first + i, parts[i]);
  return exchange(collectives, at::cat(parts).index_select(0, order.argsort()), received, sent, trains);
}

}  // namespace gradparity::parallel
