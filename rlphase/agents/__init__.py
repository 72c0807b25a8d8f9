"""The agents. Import them from `rlphase`."""
