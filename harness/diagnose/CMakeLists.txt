gradparity_library(diagnose
  SOURCES causes.cpp clipping.cpp comparison.cpp evidence.cpp inspect.cpp judge.cpp ledger.cpp loss.cpp overrides.cpp
          root_cause.cpp rows.cpp summary.cpp updates.cpp weights.cpp wording.cpp
          rules/backward_divergence.cpp rules/cast_mismatch.cpp rules/collective_mismatch.cpp rules/data_mismatch.cpp
          rules/double_reduction.cpp rules/forward_divergence.cpp rules/initial_state.cpp rules/loss_weighting.cpp
          rules/missing_gradient.cpp rules/missing_sync.cpp rules/non_finite.cpp rules/not_updated.cpp
          rules/stale_gradient.cpp rules/structure.cpp rules/unexplained.cpp rules/wrong_clip_norm.cpp
          rules/wrong_scale.cpp rules/wrong_update.cpp
  LINK gradparity::compare)
