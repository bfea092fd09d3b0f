"""Carries out plans on a device. It owns the weights, the pools, the per-slot tables and the graphs."""

from radixlm.runner.runner import Launched, Pending, Runner, Stepper
from radixlm.runner.startup import Setup, start

__all__ = ["Launched", "Pending", "Runner", "Setup", "Stepper", "start"]
