#include <algorithm>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <numeric>

#include "harness/core/error.h"
#include "harness/core/text.h"

namespace gradparity::inline core {
namespace {

// What people type where the word `among` is valid.
struct Usage {
  std::string_view among;
  std::string_view typed;        // patterns, apart by spaces, with _ for -
  std::string_view advice = {};  // by default, that `among` is intended
  bool needs_check = false;      // the advice ends by pointing at `gradparity check`
};

// The first that fits holds.
constexpr Usage kUsages[] = {
    {"fsdp", "zero3 zero_3 zero_stage3 shard full_shard fully_shard fsdp1 fsdp2 dp_shard_degree *shard_degree"},
    {"fsdp", "hsdp hybrid*", R"(write hybrid sharding as replicas and shards, as in "ddp=2,fsdp=2")"},
    {"fsdp", "zero* deepspeed ds shard_grad_op", "the engine has ZeRO's stage 3 alone, as fsdp; for the others, ",
     true},
    {"fsdp", "vpp virtual* interleav*", "the engine has no interleaved stages; for those, ", true},
    {"ddp", "data data_parallel* replica* *replicate_degree no_shard"},
    {"tp", "mp tensor* model_parallel* megatron"},
    {"sp", "seq sequence*"},
    {"pp", "pipe* stages"},
    {"cp", "context* ring ulysses"},
    {"ep", "expert* moe"},
    {"single", "none one serial"},

    {"bf16", "fp8* float8* e4m3* e5m2* mxfp8 torch.float8*",
     R"(keep a wider precision, and in a scenario's file give the model "float8": true)"},
    {"bf16", "amp autocast mixed* *_mixed",
     R"(give "bf16", or for autocast list {"compute": "fp32", "autocast": "bf16"} in a scenario's precisions)"},
    {"bf16", "tf32 int4 int8 nf4 *fp4 4bit 8bit", "the engine does not compute in that; for a job that does, ", true},
    {"bf16", "bfloat b16 bfp16"},
    {"fp32", "32 f32 full"},
    {"fp64", "64 f64"},

    {"gpt2", "qwen* mistral* mixtral* smollm* */*",
     R"(for that model, give its config.json, its folder or its hub id as "checkpoint", in place of "family")"},
    {"gpt2", "gpt gpt_2 distilgpt2 nanogpt"},
    {"llama", "llama?*"},
    {"speech_llama", "*bert* t5* gemma* phi* falcon* deepseek* mamba* gpt_* gptj opt olmo* vit* resnet* unet* whisper*",
     "the engine has no such model; for any model, ", true},

    {"adamw", "adam adamw_* fused*adam*"},
    {"adamw", "lion* lamb muon adafactor adagrad rmsprop shampoo soap sophia* *8bit",
     "the engine has no such optimizer; for any optimizer, ", true},

    {"checkpoint", "config* path pretrained* *name_or_path model_id hub* repo* weights"},
    {"family", "type model_type arch*"},
    {"layers", "num*layers n_layer* depth"},
    {"dim", "hidden* d_model n_embd width"},
    {"kv_heads", "num_key_value_heads n_kv_heads num_kv_heads"},
    {"heads", "num*heads n_head*"},
    {"ffn", "intermediate* d_ff n_inner ffn_*"},
    {"vocab", "vocab_size"},
    {"top_k", "num_experts_per_tok"},
    {"experts", "num*experts"},
    {"batch", "*batch_size global_batch"},
    {"sequence", "seq* max_length *seq_len* block_size"},
    {"ragged", "tokens token_ids ids input_ids path text dataset", R"(give a file of token ids as "file")"},
    {"accumulation", "grad*accum* micro*batches"},
    {"max_norm", "*clip* max_grad_norm"},
    {"recompute", "*checkpointing"},
    {"steps", "max_steps num_steps iterations"},
    {"lr", "learning_rate"},
    {"precisions", "dtype* mixed_precision"},
    {"layouts", "parallelism mesh strategy"},
    {"description", "comment* _comment* note* remark*"},
};

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = row[j];
      row[j] = best;
    }
  }
  return row.back();
}

std::string question(std::string_view word) { return fmt::format("did you mean \"{}\"?", word); }

// Empty if nothing is known of the word, and none is spelt like it.
std::string guess(const std::string& typed, const Strings& valid, bool always) {
  std::string word = typed;
  std::ranges::replace(word, '-', '_');
  for (const Usage& usage : kUsages) {
    if (std::ranges::count(valid, usage.among) == 0 || !matches_any(split(usage.typed, ' '), word)) continue;
    if (usage.advice.empty()) return question(usage.among);
    return fmt::format("{}{}.", usage.advice, usage.needs_check ? kUseCheck : "");
  }
  const auto nearest = std::ranges::min_element(valid, {}, [&](const auto& v) { return edit_distance(typed, v); });
  const std::size_t near = std::max<std::size_t>(2, std::max(typed.size(), nearest->size()) / 2);
  const std::size_t distance = edit_distance(typed, *nearest);
  return always || (distance <= near && distance < nearest->size()) ? question(*nearest) : "";
}

}  // namespace

std::string suggest(std::string_view word, const Strings& valid) {
  constexpr std::size_t kMostListed = 20;
  if (valid.empty()) return "remove it";
  const bool listed = valid.size() <= kMostListed;
  std::string best = guess(squeeze(word.substr(0, 200)), valid, !listed);
  if (best.empty()) return fmt::format("give one of {}", fmt::join(valid, ", "));
  return listed ? fmt::format("{} Valid: {}", best, fmt::join(valid, ", ")) : best;
}

}  // namespace gradparity::inline core
