// Which faults leave a run consistent with itself.

#include "harness/faults/catalogue.h"

namespace gradparity::faults {

std::string why_it_needs_a_reference(const Fault& fault) {
  static const std::vector<std::pair<std::string, Strings>> kByReason{
      {"one factor is common to all gradients",
       {"scaled_gradient", "world_size_scale", "mean_instead_of_sum", "accumulation_divided_twice",
        "never_divided_by_tokens", "stray_context_factor"}},
      {"it lies in the model or the rows that the step begins with",
       {"untied_weights", "buffers_not_initialised", "buffers_cast", "dropped_microbatch",
        "labels_shifted_after_split"}},
      {"it lies in the forward pass or the loss",
       {"mean_of_means", "norm_output_dtype", "fp16_autocast", "local_amax", "same_dropout_everywhere",
        "bias_on_every_rank", "missing_output_sum", "detached_module", "positions_without_offset", "local_causal_mask",
        "routed_to_local_experts"}},
      {"it lies in the gradients of activations",
       {"missing_input_gradient_sum", "missing_sp_gradient_sum", "new_masks_in_recomputation", "stage_gradients_reused",
        "key_gradients_not_returned", "local_router_gradient", "auxiliary_loss_detached"}},
      {"it lies in the optimizer's arithmetic",
       {"scaled_learning_rate", "optimizer_state_lost", "local_block_mean", "master_weights_rounded"}},
  };
  for (const auto& [reason, names] : kByReason) {
    if (std::ranges::count(names, fault.name) > 0) return reason;
  }
  return "";
}

}  // namespace gradparity::faults
