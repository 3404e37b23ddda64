#include "reference/model.h"

#include "harness/core/error.h"
#include "reference/checkpoint.h"

namespace gradparity::reference {

Batch select_rows(const Batch& batch, Range rows, at::Device device) {
  Batch part;
  for (const auto& [name, input] : batch) part[name] = input.narrow(0, rows.begin, rows.size()).to(device);
  return part;
}

Tensor Model::initial(const std::string& name) const {
  const Random stream = random_.fork("initial").fork(name);
  for (const Buffer& buffer : blueprint_.buffers) {
    if (buffer.name == name) return stream.values(buffer.shape);
  }
  const Parameter& parameter = blueprint_.parameter(name);
  return stream.values(parameter.shape, parameter.mean, parameter.deviation);
}

Tensor Model::counted_positions(int step) const {
  if (!data_.ragged) return at::ones({data_.batch, data_.sequence}, at::kBool);
  Tensor lasts = random(step, "lengths").integers({data_.batch, 1}, data_.sequence);
  // With one full row and one short one, every position is checked and the rows differ, whatever the seed.
  lasts[-1].floor_divide_(2);
  lasts[0].fill_(data_.sequence - 1);
  return at::arange(data_.sequence, at::kLong) <= lasts;
}

// Note [The first position of real text]
// Trained models keep activations at a row's first position that are a thousand times the others', and cancel them in
// their last layers. In 16 bits that position's own prediction is then mostly rounding: it makes SmolLM2's gradients
// five times as noisy, and too noisy for a verdict. So it has no term in the loss. Attention still gives it a gradient.
Batch Model::batch(int step) const {
  TORCH_CHECK(vocab_ > 0, "a model without a vocabulary must define its own batch");
  const Tensor text =
      text_.defined() ? text_[step] : random(step, "text").integers({data_.batch, data_.sequence + 1}, vocab_);
  Tensor counted = counted_positions(step);
  if (text_.defined() && data_.sequence > 1) {
    counted.select(1, 0).fill_(false);
    counted.select(1, 1).fill_(true);
  }
  return {{"input_ids", text.narrow(1, 0, data_.sequence).clone(at::MemoryFormat::Contiguous)},
          {"labels", text.narrow(1, 1, data_.sequence).masked_fill(~counted, kIgnoredLabel)}};
}

void Model::read_text(const scenario::Scenario& scenario) {
  const auto reads_none = [&] {
    return InputError("{}: data.file: this model does not train on token ids; remove it", scenario.where());
  };
  if (vocab_ == 0) throw reads_none();
  const TokenRows read = read_token_rows(scenario, vocab_);
  text_ = read.rows;
  data_.file = read.file.string();
  if (!read.note.empty()) notes_.push_back(read.note);
  // A family may have a vocabulary, and yet a batch of its own.
  const Batch first = batch(0);
  if (!first.contains("input_ids") || !first.at("input_ids").equal(Model::batch(0).at("input_ids"))) throw reads_none();
}

Index Model::terms(const Batch& batch) const { return (batch.at("labels") != kIgnoredLabel).sum().item<Index>(); }

Options::Options(const Value& model, Strings own, Json& resolved) : model_(model), resolved_(resolved) {
  own.insert(own.end(), {"family", "checkpoint", "lora", "float8"});
  model.allow(own);
}

Index Options::size(const std::string& key, Index fallback, Index most) {
  return resolved_[key] = model_[key].integer_or(fallback, 1, most);
}

double Options::number(const std::string& key, double fallback, double least, double most) {
  return resolved_[key] = model_[key].number_or(fallback, least, most);
}

bool Options::flag(const std::string& key, bool fallback) { return resolved_[key] = model_[key].boolean_or(fallback); }

void require_divides(const Value& field, Index part, std::string_view whole_name, Index whole) {
  if (whole % part == 0) return;
  field.refuse(fmt::format("{} does not divide {}, which is {}; change one of the two", part, whole_name, whole));
}

}  // namespace gradparity::reference
