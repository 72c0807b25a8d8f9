"""From observations to actions, and from envs to transitions."""
