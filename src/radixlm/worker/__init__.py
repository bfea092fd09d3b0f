"""Carries out plans on a device. It owns the weights, the pools, the per-slot tables and the graphs."""

from radixlm.worker.startup import Setup, start
from radixlm.worker.worker import Launched, Pending, Runner, Stepper

__all__ = ["Launched", "Pending", "Runner", "Setup", "Stepper", "start"]
