// Keeps the outputs of watched modules, and the gradients that enter and leave them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "reference/tensor.h"

namespace gradparity::reference {

class Watcher {
 public:
  bool enabled = false;

  // Returns the input to give the module, so that its gradient is the one through this module alone.
  Tensor enter(const std::string& module, int microbatch, const Tensor& input);
  void leave(const std::string& module, int microbatch, const Tensor& output);

  // Each hands over what it has, in the order of production, with the microbatches joined along the rows.
  std::vector<Record> take_activations() { return activations_.take(); }  // activation/
  std::vector<Record> take_gradients() { return gradients_.take(); }      // activation_grad/ and input_grad/

 private:
  class Store {
   public:
    // The first value for a key and microbatch stays, so that recomputation records nothing again.
    void keep(const std::string& key, int microbatch, const Tensor& tensor);
    std::vector<Record> take();

   private:
    std::vector<std::string> order_;
    std::map<std::string, std::map<int, Tensor>> parts_;
  };

  void watch_gradient(std::string key, int microbatch, const Tensor& tensor);

  Store activations_, gradients_;
};

}  // namespace gradparity::reference
