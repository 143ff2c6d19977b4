"""What every other folder rests on: the compiled library, arguments, shapes and equations."""
