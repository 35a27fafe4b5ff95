"""The stage that runs a program on each block of a grid, and merges the states in a tree."""
