// The slow headers that every folder with LibTorch shares. torch/torch.h would take several times as long.
#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/variable.h>

#include "harness/core/precompiled.h"
