// A LibTorch trainer that records its own step, and checks its gradient accumulation against one whole batch.
//
//   trainer FOLDER [--forget-to-divide]
#include <ATen/ATen.h>
#include <iostream>

#include "harness/diagnose/judge.h"

namespace capture = gradparity::capture;
namespace diagnose = gradparity::diagnose;

namespace {

void add(capture::Record& record, const std::string& key, const at::Tensor& tensor) {
  const auto copy = std::make_shared<at::Tensor>(tensor.detach().cpu().contiguous().clone());
  const auto* data = static_cast<const std::byte*>(copy->const_data_ptr());
  record.entries.push_back(capture::Entry::whole(key, {gradparity::DType::fp32, copy->sizes().vec(), data, copy}));
}

capture::Capture train_one_step(int microbatches, bool divide) {
  at::manual_seed(0);
  const at::Tensor inputs = at::randn({16, 8}), targets = at::randn({16, 4});
  const at::Tensor weight = at::randn({4, 8}).requires_grad_();

  capture::Record record;  // a sharded trainer also sets rank, mesh and place, and each entry's box
  add(record, "input/x", inputs);
  add(record, "param/weight", weight);
  for (int i = 0; i < microbatches; ++i) {
    const at::Tensor output = at::linear(inputs.chunk(microbatches)[i], weight).tanh();
    (at::mse_loss(output, targets.chunk(microbatches)[i]) / (divide ? microbatches : 1)).backward();
  }
  add(record, "grad/weight", weight.grad());
  add(record, "updated/weight", weight - 0.1 * weight.grad());
  return capture::Capture::of({std::move(record)});
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: trainer FOLDER [--forget-to-divide]\n";
    return 2;
  }
  const capture::Capture whole = train_one_step(1, true), accumulated = train_one_step(4, argc == 2);
  whole.write(gradparity::Path(argv[1]) / "whole");
  accumulated.write(gradparity::Path(argv[1]) / "accumulated");

  const diagnose::Judgement judgement = diagnose::judge(whole, accumulated);
  for (const diagnose::Finding& finding : judgement.findings)
    std::cout << finding.cause << ": " << finding.message << "\n";
  return judgement.verdict == diagnose::Verdict::pass ? 0 : 1;
}
