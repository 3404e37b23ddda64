gradparity_library(parallel
  SOURCES autograd.cpp collectives.cpp context.cpp context_parallel.cpp ddp.cpp expert_parallel.cpp fsdp.cpp
          gradient_buffer.cpp optimizer.cpp pipeline.cpp placement.cpp rank.cpp shard.cpp tensor_parallel.cpp
  LINK gradparity::reference gradparity::comm
  PCH reference)
