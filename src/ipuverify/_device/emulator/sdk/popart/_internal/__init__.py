"""PopART's C++ IR, which the emulator does not have."""
