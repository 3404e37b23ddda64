#include "harness/run/engine.h"

int main(int argc, char** argv) { return gradparity::run::main(argc, argv); }
