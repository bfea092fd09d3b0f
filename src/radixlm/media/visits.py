from radixlm.cancellation import CancelScope as Visit

__all__ = ["Visit"]
