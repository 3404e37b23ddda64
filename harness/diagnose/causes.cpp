#include "harness/diagnose/causes.h"

#include <algorithm>

#include "harness/core/error.h"

namespace gradparity::diagnose {

const std::vector<Explanation>& explanations() {
  static const std::vector<Explanation> kCauses{
      {Cause::structure,
       "The runs have different parameters, shapes or trainable sets, or a tied weight has become two.",
       "check that both runs build, freeze and tie the same model, and tie weights again after sharding",
       "Weights are tied before to_empty() or parallelize_module replaces one of them; the two ends of a tie lie in "
       "different FSDP units; requires_grad is set in one script only.",
       "The vocabulary is padded to a multiple that depends on the TP size; --untie-embeddings-and-output-weights is "
       "given to one run only.",
       "Under ZeRO-3 a parameter's shape is read outside GatheredParameters, where it is empty; a module is replaced "
       "after deepspeed.initialize.",
       "List named_parameters() in both runs after all wrapping, and compare names, shapes and requires_grad."},
      {Cause::initial_state,
       "Weights, buffers or optimizer state differ before the first step, from the reference's or between the replicas "
       "of an axis.",
       "load one checkpoint in both runs, or build the model from one seed on every rank before sharding",
       "Each rank seeds with its rank before building the model: DDP broadcasts rank 0's weights, but fully_shard does "
       "not. Buffers stay uninitialised after to_empty().",
       "Weights initialised on the GPU depend on the TP size unless --use-cpu-initialization is set; "
       "--data-parallel-random-init gives each replica its own.",
       "zero.Init partitions each module as it is built, so a later init function writes into empty tensors.",
       "Save the reference's state_dict and load it in the sharded run, or let gradparity.replay copy the weights."},
      {Cause::data_mismatch,
       "The ranks' samples, taken together and in any order, are not the reference's; or ranks that should share "
       "samples do not; or the token counts differ.",
       "shard the batch by the data-parallel rank, so that all ranks together see the reference's samples once",
       "The loader has no DistributedSampler; the sampler gets the global rank where TP ranks must share samples; an "
       "IterableDataset is read whole by every rank.",
       "The global batch size differs between the runs; TP ranks read the loader themselves instead of receiving the "
       "first rank's batch.",
       "train_batch_size is not the micro batch times the accumulation steps times the data-parallel size that the "
       "reference assumes.",
       "Print the first tokens of each sample on each rank, with shuffling off."},
      {Cause::forward_divergence, "Weights and samples match, and this is the first module whose output differs.",
       "compare what this module computes in the two runs; if it is sharded, check its bias, heads, positions and "
       "dropout",
       "A row-parallel bias is added before the sum; a fused QKV weight is cut as one block; head counts are not "
       "divided by the TP size; dropout is on.",
       "Fused QKV or gate weights are converted in the wrong order; dropout runs outside the right RNG tracker; a "
       "sequence shard starts its positions at 0.",
       "AutoTP cuts a fused layer that it does not know; injected kernels compute something slightly different.",
       "Record the outputs of this module's children, with dropout off, and repeat in fp64."},
      {Cause::routing_mismatch,
       "The reference replayed the candidate's choice of experts, and by its own scores some choice is not within "
       "rounding of a tie.",
       "check that every rank chooses among all experts, by the same scores and the same bias",
       "Experts of other ranks are masked out before the top-k; a balancing bias is updated from a rank's own counts.",
       "The expert bias is not all-reduced; group-limited routing is set in one run only.",
       "Noisy gating, or random token selection, is on.",
       "Print the router's scores and its choice for one token in both runs."},
      {Cause::loss_computation,
       "The model's output matches the reference's, and the loss or the gradient that it gives the output does not.",
       "look at the code between the output and the loss: each sum, mean or gather must span all ranks that hold the "
       "batch or the vocabulary, in the backward pass too",
       "Advantages or weights are normalised over a rank's own batch; features are gathered with an all_gather that "
       "passes no gradient; a mean is over the local part of the vocabulary.",
       "Label smoothing or a z-loss is taken over the local vocabulary; a statistic is reduced over the data group "
       "without the context ranks.",
       "Under sequence parallelism the loss is a mean over a rank's own positions.",
       "Feed both runs' loss functions one saved output, and compare each intermediate sum."},
      {Cause::loss_scale_mismatch, "The ranks multiplied their losses by different loss scales.",
       "share the scaler's overflow flag over all ranks, and save and load its state on every rank",
       "A plain GradScaler sees only a rank's own shards under FSDP, so one rank halves its scale alone; only rank 0 "
       "loads the scaler's state.",
       "The overflow flag is reduced over the model-parallel group alone under the distributed optimizer.",
       "An overflow in one rank's partition, or in its experts, is not all-reduced.",
       "Log get_scale() on every rank in each step, and find the first at which they part."},
      {Cause::buffer_divergence, "A buffer began as the reference's, and differs from it after a step.",
       "reduce the statistics that update this buffer over the ranks first, and update it once a step",
       "A moving average or a codebook is updated from a rank's own batch, and DDP's broadcast_buffers then keeps rank "
       "0's; activation checkpointing updates it twice.",
       "An expert bias or an amax history is updated without its all-reduce.",
       "Buffers are not partitioned or synchronised, whatever the ZeRO stage.",
       "Print the buffer on each rank after one step, beside the single-device run's."},
      {Cause::backward_divergence,
       "The forward pass matches, and this is the first module whose output or input gradient differs.",
       "look at the backward pass of what follows this tensor: its collectives, and any recomputation",
       "dist.all_reduce is used in the forward pass, where autograd does not see it; a custom Function has the wrong "
       "backward; checkpointing recomputes with another RNG state.",
       "A gather's backward splits where it should reduce-scatter, or the reverse; a column-parallel input misses "
       "copy_to_tensor_model_parallel_region.",
       "Activation checkpointing runs without the model-parallel RNG tracker, or partitions activations over the wrong "
       "group.",
       "Turn checkpointing off, then check each custom collective with torch.autograd.gradcheck in fp64."},
      {Cause::loss_weighting,
       "The gradients differ, and the ranks' or microbatches' losses fit the reference's far better when weighted by "
       "their tokens.",
       "divide the summed loss by the tokens of the whole step, counted over all data ranks and microbatches",
       "cross_entropy keeps its default mean on samples of unequal length, and DDP or the accumulation loop then "
       "averages the means.",
       "--calculate-per-token-loss is off, so each microbatch is averaged alone.",
       "engine.backward divides each microbatch's mean by gradient_accumulation_steps.",
       "Give every sample the same number of labelled tokens: if the runs then match, this is the cause."},
      {Cause::missing_gradient, "A gradient that the reference has is absent or all zero, on some ranks or on all.",
       "look for a detach, a no_grad region or a hook that never ran between the loss and these parameters",
       "Reentrant checkpointing gets inputs that need no gradient; a frozen encoder's no_grad covers the adapter too; "
       "forward() is called directly, so FSDP's hooks don't run.",
       "The gradient is in main_grad, not grad; a parameter was added after the gradient buffers were built.",
       "ZeRO frees param.grad after the reduction, so it must be read with safe_get_full_grad.",
       "Put a tensor hook on the module's output to see whether the backward pass reaches it."},
      {Cause::missing_sync,
       "Replicas of a gradient, a weight's or an input's, differ along an axis, and their sum or mean is the "
       "reference.",
       "reduce these gradients over that axis before clipping; check no_sync, the process group, and calls that bypass "
       "the wrapper",
       "The forward pass calls model.module; no_sync covers the last microbatch; parameters are added after wrapping "
       "or ignored by FSDP; q and k norms see only local heads.",
       "A norm weight lacks its sequence_parallel mark, or finalize_model_grads is not called.",
       "The loop calls loss.backward() instead of engine.backward(); the last microbatch is not seen as an "
       "accumulation boundary.",
       "Look in the report for the collectives that carried one of these gradients, and for the axis that they leave "
       "out."},
      {Cause::double_reduction,
       "Different shards of an axis hold the same values, the sum or mean of the reference's shards; or the recorded "
       "collectives have one gradient reduced twice over one axis in one microbatch.",
       "remove the second all-reduce: the wrapper has already reduced these gradients",
       "A hand-written all_reduce loop stays in the script after DDP or FSDP is added; with use_orig_params it reaches "
       "the shards that it used to skip.",
       "Code that reduces the parameters which FSDP ignores selects the sharded ones too.",
       "The model is wrapped in DDP and then given to deepspeed.initialize.",
       "Search the training loop and its callbacks for all_reduce between backward() and step()."},
      {Cause::wrong_scale,
       "Gradients are a constant multiple of the reference's, in all tensors or some. Clipping and Adam hide this from "
       "the loss curve.",
       "look for a sum where a mean is intended, or a division by the wrong size",
       "The loss is divided by the accumulation steps twice or never; DDP's mean is undone with the world size where "
       "the data-parallel size is intended; GradScaler.unscale_ is missing.",
       "A gradient that is complete on every TP rank is summed over them; a loss is scaled by the wrong group's size.",
       "The loop divides by gradient_accumulation_steps although the engine does.",
       "Change one mesh size, or the accumulation, and see whether the factor follows it."},
      {Cause::stale_gradient, "A gradient is this step's plus what the previous step left behind.",
       "zero the gradients of every trained parameter after each step",
       "zero_grad is missing, or is called on an optimizer that holds only some of the parameters.",
       "optimizer.zero_grad is called without the model's zero_grad_buffer.",
       "The loop steps the wrapped optimizer instead of the engine, which is what clears the gradients.",
       "Check that each .grad is None or zero before the first backward pass of a step."},
      {Cause::wrong_accumulation,
       "A gradient is a sum of its microbatches' contributions, but some have another weight in it, or none.",
       "look at what clears, scales or overwrites the gradients between the microbatches",
       "zero_grad is called in every microbatch; gradients are divided, clipped or unscaled inside the accumulation "
       "loop; a hand-written sum over the ranks runs after every microbatch.",
       "zero_grad_buffer is called between microbatches; main_grad is assigned where it should be added to.",
       "The accumulation boundary is set by hand, and disagrees with gradient_accumulation_steps.",
       "Repeat the run with one microbatch of the whole batch: if it then passes, this is the cause."},
      {Cause::wrong_clip_norm,
       "The logged norm, or the coefficient that was applied, does not follow from the run's own gradients.",
       "sum the squares over the axes that shard each gradient, and count each replica once",
       "torch.nn.utils.clip_grad_norm_ is used on FSDP1's shards instead of the wrapper's method, or on DTensors' "
       "local parts; clipping comes before unscale_.",
       "A parameter's tensor_model_parallel or shared mark is wrong, so its replicas are counted again or its shards "
       "left out.",
       "The loop clips by itself, on gradients that ZeRO has partitioned, instead of setting gradient_clipping.",
       "Print the norm on every rank: all must be equal, and equal to the single-device run's."},
      {Cause::cast_mismatch,
       "A tensor, an input, the master weights or a reduction has a narrower dtype than intended; or values that "
       "should be wide carry only a narrow type's bits; or they lie on fp16's underflow grid of 2^-24.",
       "check the mixed-precision policy's reduce, buffer and output dtypes, and any cast of the whole model",
       "reduce_dtype is left out and so follows param_dtype; model.to(torch.bfloat16) rounds buffers such as rotary "
       "frequencies; autocast defaults to fp16 on CUDA.",
       "--grad-reduce-in-bf16 is set, or gradients are not accumulated in fp32.",
       "communication_data_type or grad_accum_dtype is left to follow the model's 16-bit type.",
       "Repeat the sharded run in fp32: a cast that belongs to the policy then disappears."},
      {Cause::non_finite, "The first NaN or infinity of the step, with its rank.",
       "look at what produced this tensor on that rank: a division by no tokens, an fp16 overflow, or unset memory",
       "A rank's batch has no labelled token, so its mean is 0/0; to_empty() left memory unset; a scaler's overflow "
       "flag is not shared among the ranks.",
       "The loss mask sums to zero on a rank; an overlapped reduction reads a buffer that is still being written.",
       "An overlapped reduction races with the backward pass; the fp16 loss scale starts too high.",
       "Run that rank's batch alone under torch.autograd.detect_anomaly, with communication overlap off."},
      {Cause::not_updated, "The gradients match, but weights stay where the reference's move.",
       "build the optimizer after sharding, from the parameters that the model has then",
       "The optimizer is built before fully_shard or accelerate's prepare, and holds the old tensors; a parameter is "
       "in no group; bf16 weights absorb a small step.",
       "The fp32 master weights are not copied back, or their all-gather is not waited for.",
       "model_parameters leaves out some trained parameters; the step is not at an accumulation boundary.",
       "Check that each trained parameter is, by identity, in one of the optimizer's groups."},
      {Cause::wrong_update, "The gradients match, but the weights move differently.",
       "compare the optimizers' settings, and check that any norm or mean over a tensor spans all of its shards",
       "A layer-wise or block-wise optimizer takes its statistics over the local shard; flat parameters lose the "
       "shapes that select weight decay; the learning rate is scaled by the world size.",
       "The distributed optimizer cuts tensors into flat ranges, which suits only element-wise optimizers.",
       "ZeRO hands flat partitions to an optimizer that is not element-wise; a scheduler is stepped twice.",
       "Repeat both runs with plain SGD: if they then match, the optimizer is at fault."},
      {Cause::collective_mismatch,
       "The ranks of a group disagree on the kind, size or dtype of a collective, or one never arrives at it.",
       "make every rank of the group take the same path; look for branches on the rank or on the data",
       "A logging or checkpoint branch calls a collective on rank 0 alone; a module is used on some ranks only; "
       "loaders end at different steps.",
       "Ranks get different numbers of microbatches, or TP ranks different sequence lengths.",
       "Under ZeRO-3, ranks run different submodules, and so gather different parameters.",
       "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL, and look at what the odd rank did after its last call."},
      {Cause::missing_wait,
       "An asynchronous collective's tensor is used, or the step ends, before anything has waited for it.",
       "keep the handle that async_op=True returns, and call its wait() before the tensor is used",
       "all_reduce is called with async_op=True and its result is dropped; only the last of several handles is waited "
       "for; the buffer is divided before the wait.",
       "An overlapped reduction is started, and finish_grad_sync is not called before the optimizer's step.",
       "A hand-written reduction of experts' or shared gradients is launched beside the engine's, and never joined.",
       "Set async_op=False: if the loss changes, this is the cause."},
      {Cause::shared_randomness,
       "Data ranks with different samples drew the same noise or timesteps, so a step has fewer independent draws than "
       "one device would make.",
       "after the model is built, seed each data rank differently, as with seed + its data-parallel rank",
       "torch.manual_seed gets one seed on every rank, so that all build the same model, and is not called again; "
       "accelerate's set_seed lacks device_specific=True.",
       "Noise is drawn from the default generator, which all data ranks seed alike without "
       "--data-parallel-random-init.",
       "The script seeds once before deepspeed.initialize, with no rank in the seed.",
       "Print the first values of the noise on each rank."},
      {Cause::wrong_schedule,
       "The job steps its learning-rate scheduler more often in a training step than one process does, and its rate "
       "differs.",
       "step the scheduler once for each update, or multiply its warm-up and total steps by the number of processes",
       "accelerate's prepared scheduler steps once for each process, and its lengths are given in updates.",
       "The scheduler is advanced by the samples of a step and by the loop as well.",
       "The loop steps a scheduler that was also given to deepspeed.initialize, which steps it too.",
       "Log the learning rate of each step on one device and on several, and compare the curves."},
      {Cause::stale_copy,
       "A module beside the trained one, such as a moving average or a teacher, changes in each step of one process, "
       "and not on all of the job's ranks.",
       "update the copy on every rank that holds it, and in its own shards, not in a gathered temporary",
       "The update is written to the result of full_tensor(), or inside summon_full_params without writeback; it is "
       "in a branch for rank 0.",
       "The average is updated on the first data rank alone, or from weights that have not been gathered yet.",
       "Under ZeRO-3 the update runs inside GatheredParameters without modifier_rank, so it is thrown away.",
       "Print a checksum of the copy on each rank before and after a step."},
      {Cause::not_restored,
       "A job that went on from its checkpoint does not have something that the job which saved it had: weights, "
       "optimizer state, the schedule, the position in the data, a generator's state, the loss scale or an average.",
       "save it with the checkpoint on every rank that has a part of it, and load it before the first step",
       "Rank 0 alone saves a sharded state; the optimizer is made after its state was loaded, or has no state yet for "
       "torch.distributed.checkpoint to load into.",
       "Each tensor or pipeline rank has its own generator, and only one is saved.",
       "Only the 16-bit weights are loaded, with load_module_only or load_optimizer_states=False.",
       "Print a checksum of it on each rank after saving, and again before the first resumed step."},
      {Cause::unexplained,
       "A difference that is too large for rounding, and that no rule fits. The finding gives its place and numbers.",
       "record module outputs and their gradients to find the first module that differs",
       "Dropout is on; kernels are not deterministic; TF32 is on but not declared; two faults are at work at once.",
       "Fused kernels differ between the runs; batch statistics or routing depend on a rank's own batch.",
       "Gradients are compressed or quantised on the wire.",
       "Give diff a --truth and a --repeat, record activations, and switch settings off with gradparity bisect."},
  };
  return kCauses;
}

const Explanation& explanation_of(Cause cause) {
  return *std::ranges::find(explanations(), Named(cause), &Explanation::cause);
}

Cause cause_named(std::string_view name) {
  std::string word = squeeze(name);
  std::ranges::replace(word, '-', '_');
  if (const auto cause = value_named<Cause>(word)) return *cause;
  throw InputError("unknown cause \"{}\"; {}", name,
                   value_named<Reason>(word) ? "that is a reason for no verdict, which docs/reports.md describes"
                                             : suggest(word, names_of(Cause{})));
}

}  // namespace gradparity::diagnose
