"""Expert parallelism: where experts are placed, and how the ranks of a group work together."""
