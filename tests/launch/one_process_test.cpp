// What the launchers are asked for in a reference.

#include <catch2/catch_test_macros.hpp>

#include "harness/launch/job.h"

using namespace gradparity;
using launch::as_one_process;

TEST_CASE("mpirun starts one process, and the script keeps its own flags") {
  CHECK(as_one_process({"mpirun", "-np", "4", "--bind-to", "none", "python", "train.py", "-n", "4"}, false) ==
        Strings{"mpirun", "-n", "1", "--bind-to", "none", "python", "train.py", "-n", "4"});
}

TEST_CASE("deepspeed is given nothing for which it would ignore the one visible GPU") {
  const Strings plain{"deepspeed", "--hostfile", "", "train.py", "--num_gpus", "2"};
  CHECK(as_one_process({"deepspeed", "--include", "localhost:4,5", "train.py", "--num_gpus", "2"}, true) == plain);
  CHECK(as_one_process({"deepspeed", "--num_gpus=2", "-H", "hosts", "train.py", "--num_gpus", "2"}, true) == plain);
  CHECK(as_one_process({"deepspeed", "--include", "localhost:0,1", "train.py"}, false) ==
        Strings{"deepspeed", "--hostfile", "", "--num_gpus", "1", "train.py"});
}

TEST_CASE("accelerate goes through torchrun where it has GPUs") {
  const Strings command{"accelerate", "launch", "--num_processes", "8", "train.py"};
  CHECK(as_one_process(command, true) == command);
  CHECK(as_one_process(command, false) == Strings{"accelerate", "launch", "--num_processes=1", "train.py"});
}

TEST_CASE("srun starts one task, and a launcher inside it one process") {
  CHECK(as_one_process({"srun", "-N2", "-n", "16", "--label", "-p", "gpu", "--gpus=16", "-w", "a,b", "accelerate",
                        "launch", "--num_processes", "16", "train.py", "-n", "3"},
                       false) == Strings{"srun", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--label", "-p",
                                         "gpu", "--gpus=1", "accelerate", "launch", "--num_processes=1", "train.py",
                                         "-n", "3"});
}

TEST_CASE("a command is one node's share only if its own launcher says so") {
  using launch::is_share_of_a_job;
  CHECK(is_share_of_a_job({"torchrun", "--nnodes", "2", "train.py"}));
  CHECK(is_share_of_a_job({"sh", "-c", "accelerate launch --num_machines=4 train.py"}));
  CHECK_FALSE(is_share_of_a_job({"torchrun", "--nnodes=1", "train.py", "--nnodes", "2"}));
  CHECK_FALSE(is_share_of_a_job({"srun", "torchrun", "--nnodes", "2", "train.py"}));
}
