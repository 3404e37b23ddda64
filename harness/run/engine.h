// The whole program, engine included. A program of your own calls it after registering its model families.
#pragma once

namespace gradparity::run {

int main(int argc, char** argv);

}  // namespace gradparity::run
