// SGD with momentum and AdamW as torch.optim has them, and Adam-mini (Zhang et al., 2024), on whole tensors.
#pragma once

#include <map>
#include <string>

#include "harness/scenario/scenario.h"
#include "reference/blueprint.h"
#include "reference/tensor.h"

namespace gradparity::reference {

// The elements of a parameter that share a second moment, which is the mean of their squared gradients.
struct Blocks {
  bool per_element = true;  // as in Adam; then the rest is unused
  int dim = 0;              // an element's block is its index along `dim`, divided by `span`
  Index span = 1;
  Index count = 0;  // of blocks
  Index size = 1;   // elements in each
};

// Per element unless the optimizer is Adam-mini. Throws InputError, naming the parameter, if its group cannot apply.
Blocks blocks_of(const scenario::Scenario& scenario, const Parameter& parameter);

// Adam-mini spares norms and biases, as its published package does. The others decay everything.
double weight_decay_of(const scenario::Optimizer& settings, const Parameter& parameter);

class Optimizer {
 public:
  explicit Optimizer(const scenario::Scenario& scenario) : scenario_(scenario) {}

  // The parameter after one step, as a new tensor. Each parameter counts its own steps.
  Tensor update(const Parameter& parameter, const Tensor& weight, const Tensor& grad);

 private:
  struct State {
    Tensor first, second;
    int steps = 0;
  };

  const scenario::Scenario& scenario_;
  std::map<std::string, State> states_;
};

}  // namespace gradparity::reference
