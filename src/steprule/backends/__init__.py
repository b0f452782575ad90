"""The ways to run a program: compiled for the CPU, compiled by Triton, or with an array library."""
