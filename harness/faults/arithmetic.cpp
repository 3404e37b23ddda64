// Forward and backward passes that compute something else: TP's sums, dropout's masks and float8's scales.

#include <ranges>

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

using parallel::TpSum;
using reference::Style;

bool has_style(const Facts& facts, const std::string& module, Style style) {
  const reference::PlanEntry* entry = facts.blueprint().planned(module);
  return entry != nullptr && entry->style == style;
}

// Whether one of the fault's row-parallel linears has a bias, or lacks one.
Need row_linear(const std::string& words, bool bias) {
  return {words, [bias](const Facts& facts) {
            return std::ranges::any_of(facts.blueprint().linears(), [&](const auto& item) {
              const Strings& patterns = facts.limits.parameters;
              const bool chosen =
                  patterns.empty() || covers_any(patterns, item.first) || covers_any(patterns, item.first + ".weight");
              return chosen && item.second.bias == bias && has_style(facts, item.first, Style::row);
            });
          }};
}

auto skip_sum(TpSum skipped, Style style) {
  return on(&Seams::tp_sum, [=](const Scope& scope, const std::string& module, TpSum which, bool& made) {
    if (which == skipped && scope.hits(module) && has_style(scope.facts(), module, style)) made = false;
  });
}

// The innermost watched module around the last of the chosen weights that has one.
std::string last_watched(const Facts& facts) {
  for (const Placement& placement : facts.chosen | std::views::reverse) {
    for (const std::string& module : facts.blueprint().watched | std::views::reverse) {
      const bool is_wanted = !facts.limits.parameters.empty() || module.ends_with("mlp");
      if (is_wanted && placement.parameter->name.starts_with(module + ".")) return module;
    }
  }
  return "";
}

void scale_backward(Seams& seams, const Scope& scope) {
  seams.module_output +=
      [scope, module = last_watched(scope.facts())](const std::string& name, reference::Tensors& outputs) {
        if (!scope.now() || name != module || !outputs[0].requires_grad()) return;
        outputs[0].register_hook([factor = scope.factor(2)](const Tensor& gradient) { return gradient * factor; });
        outputs[0] = at::alias(outputs[0]);  // so that the gradient is watched before it is changed
      };
}

}  // namespace

Faults arithmetic_faults() {
  return {
      {"missing_output_sum",
       Cause::missing_sync,
       "A row-parallel linear's partial outputs are never summed.",
       kParameters | kStep,
       {needs::tp, needs::no_sp, row_linear("a row-parallel linear without a bias", false), needs::activations},
       skip_sum(TpSum::output, Style::row)},
      {"missing_input_gradient_sum",
       Cause::missing_sync,
       "The partial gradients of a column-parallel input are never summed.",
       kStep,
       {needs::tp, needs::no_sp, needs::activations},
       skip_sum(TpSum::input_gradient, Style::region)},
      {"missing_sp_gradient_sum",
       Cause::backward_divergence,
       "The backward pass of SP's all-gather splits where it should reduce-scatter.",
       kStep,
       {needs::tp, {"sp", [](const Facts& facts) { return facts.job.layout.sp; }}, needs::activations},
       skip_sum(TpSum::input_gradient, Style::region)},
      {"bias_on_every_rank",
       Cause::forward_divergence,
       "A row-parallel bias is added before the sum, and so tp times.",
       kParameters | kStep,
       {needs::tp, row_linear("a row-parallel linear with a bias", true), needs::activations},
       on(&Seams::bias_before_sum,
          [](const Scope& scope, const std::string& module, bool& before) { before |= scope.hits(module); }),
       R"({"model": {"bias": true}})"},
      {"same_dropout_everywhere",
       Cause::forward_divergence,
       "Every rank draws the dropout masks of the first rows, heads and positions.",
       kStep,
       {needs::ranks, needs::dropout, needs::activations},
       on(&Seams::dropout_window, [](const Scope&, auto& window, const auto&) { std::ranges::fill(window.offset, 0); }),
       R"({"model": {"dropout": 0.2}})"},
      {"new_masks_in_recomputation",
       Cause::backward_divergence,
       "Activation checkpointing does not restore the random state.",
       kStep,
       {{"train.recompute", [](const Facts& f) { return !f.blueprint().recomputed(f.job.scenario.train).empty(); }},
        needs::dropout,
        needs::activations},
       on(&Seams::dropout_site, [](const Scope&, std::string& site, bool again) { site += again ? " again" : ""; }),
       R"({"model": {"dropout": 0.2}, "train": {"recompute": true}})"},
      {"scaled_backward",
       Cause::backward_divergence,
       "The backward pass of a module, by default the last MLP, is multiplied by a factor, 2 by default.",
       kParameters | kStep | kFactor,
       {{"a trained MLP, or a watched module in `parameters`", [](const Facts& f) { return !last_watched(f).empty(); }},
        needs::activations},
       scale_backward},
      {"local_amax",
       Cause::forward_divergence,
       "Each rank takes float8's scale from its own shard.",
       kStep,
       {needs::ranks,
        {"model.float8",
         [](const Facts& f) {
           return std::ranges::any_of(f.blueprint().linears(), [](const auto& item) { return item.second.float8; });
         }},
        {"fp64, as float8's own noise hides it otherwise",
         [](const Facts& facts) { return facts.job.precision.compute == DType::fp64; }},
        needs::activations},
       on(&Seams::amax_axes, [](const Scope&, AxisNames& axes) { axes.clear(); }),
       R"({"model": {"float8": true}})"},
  };
}

}  // namespace gradparity::faults
