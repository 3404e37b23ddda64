// Pipeline parallelism. A stage runs its own layers of each microbatch, sends their outputs on, and later gets their
// gradients back. Without pp the one stage takes its microbatches in turn.
#pragma once

#include <map>

#include "harness/parallel/seams.h"

namespace gradparity::parallel {

using reference::Tensors;

class Pipeline {
 public:
  // A microbatch's two passes. `forward` is to call `run`, and `backward` to differentiate `roots` with `seeds`.
  struct Passes {
    Shape rows;  // of each microbatch
    std::function<void(int)> forward;
    std::function<void(int, const Tensors& roots, const Tensors& seeds)> backward;  // no roots on the last stage
  };

  Pipeline(const Workspace& workspace, const reference::Blueprint& blueprint);

  bool is_last() const { return stage_ + 1 == stages_; }

  // Makes every pass of a step, in the order of the scenario's schedule.
  void schedule(const Passes& passes);

  // This stage's part of the chain, for the microbatch whose forward pass is under way.
  Tensor run(const reference::Chain& chain);

 private:
  // What the stage before sends, as it says before its first microbatch.
  struct Form {
    Shape shape;
    at::ScalarType type = at::kFloat;
    bool tracked = false;
  };

  void forward(int index, const Passes& passes);
  void backward(int index, const Passes& passes);

  // A neighbour that sends while this stage does would wait for ever, so each posts its send and its receive together.
  // -1 stands for no microbatch.
  void with_next(int sent, int received);
  void with_previous(int sent, int received, const Passes& passes);
  void swap(int peer, const Tensors& outgoing, const Tensors& incoming);
  void send_forms(const Tensors& outputs);
  void receive_forms();

  const Workspace& workspace_;
  int stages_, stage_;
  Range layers_;
  std::vector<Form> forms_;
  std::map<int, Tensors> inputs_, outputs_, seeds_;  // by microbatch, until they are used
};

}  // namespace gradparity::parallel
