"""The commands, which only read flags, call the library and print."""
