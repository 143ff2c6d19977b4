"""What all other folders use: the compiled library, arguments, shapes, equations and seeds."""
