"""The file format of checkpoints and demonstrations."""
