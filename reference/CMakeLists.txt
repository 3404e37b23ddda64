gradparity_library(reference
  SOURCES attention.cpp blueprint.cpp checkpoint.cpp context.cpp mixture.cpp model.cpp narrow_product.cpp optimizer.cpp random.cpp
          routing.cpp step.cpp tensor.cpp token_file.cpp watcher.cpp families/dit.cpp families/families.cpp families/gpt2.cpp
          families/llama.cpp families/llama_config.cpp families/speech_llama.cpp
  LINK gradparity::scenario gradparity::capture gradparity::torch
  PCH reference)
