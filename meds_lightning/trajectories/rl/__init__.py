"""Offline RL on whole episodes: rewards, the behaviour policy, and export."""
