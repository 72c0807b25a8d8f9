"""PettingZoo's games of several players, as envs to train and evaluate on."""
